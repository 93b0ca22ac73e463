"""Run by a Python that has timm and transformers: `INPUT EXPORT...` leaves outputs.npy in each export's folder.

INPUT is an array of normalised images, or a folder of photos, whose class names are then the outputs.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image


def load(folder):
    """Returns the model's function, its preprocessing and its class names."""
    if not (folder / "preprocessor_config.json").exists():
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model, lambda image: transform(image)[None], model.pretrained_cfg["label_names"]
    has_head = "Classification" in transformers.AutoConfig.from_pretrained(folder).architectures[0]
    kind = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return (
        lambda pixels: model(pixels)["logits" if has_head else "pooler_output"].flatten(1),
        lambda image: processor(image, return_tensors="pt").pixel_values,
        model.config.id2label,
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    given, *folders = map(Path, sys.argv[1:])
    for folder in folders:
        run, preprocess, names = load(folder)
        if given.is_dir():
            photos = (Image.open(file).convert("RGB") for file in sorted(given.glob("val/*/*")))
            outputs = [names[run(preprocess(photo)).argmax().item()] for photo in photos]
        else:
            outputs = run(torch.tensor(np.load(given)).permute(0, 3, 1, 2))
        np.save(folder / "outputs.npy", outputs)
