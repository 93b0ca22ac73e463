"""Classifies photos with ONNX Runtime, NumPy and Pillow alone: python classify_onnx.py EXPORTED PHOTO..."""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the import, or ONNX Runtime reports to Microsoft

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def cropped(file, settings):
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode.startswith("I"):  # grey of more than 8 bits, which Pillow would clip
        levels = np.asarray(image, np.int64) * 256 // (settings.get("white", 65535) + 1)
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    image = image.convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    shown = settings
    if settings["crop"] == "rect":
        shown = min(settings["rectangles"], key=lambda it: abs(np.log(image.width / image.height / it["aspect"])))
    source, target = np.array(image.size), np.array(shown["image_size"][::-1])  # width, height
    window = source if settings["crop"] == "squash" else target * (source / target).min()
    margin = np.maximum(source - window * settings["crop_fraction"], 0) / 2
    resampling = Image.Resampling[settings["interpolation"].upper()]
    if settings["crop"] == "snapped":
        whole = np.floor(source * (target / source).max() / settings["crop_fraction"] + 1e-6)
        corner = (whole - target) // 2
        return np.asarray(image.resize(whole.astype(int).tolist(), resampling).crop([*corner, *(corner + target)]))
    # In floats, since Pillow would round bytes between its two passes.
    bands = [
        band.convert("F").resize(target.tolist(), resampling, [*margin, *(source - margin)]) for band in image.split()
    ]
    return np.clip(np.dstack(bands) + 0.5, 0, 255).astype(np.uint8)


def probabilities(folder, files):
    settings = json.loads(Path(folder, "preprocessing.json").read_text())
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    for file in files:
        (rows,) = session.run(["probabilities"], {"images": cropped(file, settings)[None]})
        yield rows[0]


if __name__ == "__main__":
    folder, *files = sys.argv[1:]
    names = json.loads(Path(folder, "preprocessing.json").read_text())["display_names"]
    for file, row in zip(files, probabilities(folder, files), strict=True):
        print(f"{file}: {names[row.argmax()]} ({row.max():.1%})")
