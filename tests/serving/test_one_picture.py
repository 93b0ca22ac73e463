"""Every kind of image file goes through `prepare`, training, `predict` and the export, and shows one picture."""

import struct
import zlib
from typing import NamedTuple

import cv2
import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from hvdtrain.datasets.prepare.resizing import resize_to_all
from hvdtrain.input.decoding import draw_crop
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec, Normalisation
from hvdtrain.models.tensors import tensors_of
from hvdtrain.serving.export import export
from hvdtrain.serving.prediction import predict
from hvdtrain.strategy.table import View
from tests.datasets.writers import encode

SIDE = 32
COLOURS = np.array([[[200, 90, 60], [70, 170, 90]], [[80, 90, 190], [250, 250, 250]]], np.uint8)
GREYS = np.array([[30, 100], [170, 250]], np.uint8)
# How a camera stores an upright picture, for each EXIF orientation.
STORED = {
    1: lambda it: it,
    2: np.fliplr,
    3: lambda it: np.rot90(it, 2),
    4: np.flipud,
    5: lambda it: it.swapaxes(0, 1),
    6: np.rot90,
    7: lambda it: np.rot90(it, 2).swapaxes(0, 1),
    8: lambda it: np.rot90(it, -1),
}


class Kind(NamedTuple):
    encoded: bytes
    quarters: np.ndarray  # what a person sees
    export_refusal: str | None = None


def enlarged(quarters):
    return np.ascontiguousarray(quarters.repeat(SIDE // 2, 0).repeat(SIDE // 2, 1))


def exif_of(orientation, endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif[0x010F] = "a maker"
    exif[0x0112] = orientation
    return exif.tobytes()


def deep_colour(rgb, suffix):
    return cv2.imencode(suffix, enlarged(rgb)[..., [2, 1, 0, 3][: rgb.shape[2]]])[1].tobytes()


def with_png_chunk(png, name, content):
    return (
        png[:33] + struct.pack(">I", len(content)) + name + content + zlib.crc32(name + content).to_bytes(4) + png[33:]
    )


def every_kind():
    convert = "Convert other files to PNG"
    photo = Image.fromarray(enlarged(COLOURS))
    grey = enlarged(GREYS)
    alpha = np.array([[[0], [128]], [[255], [255]]], np.uint8)
    clear = Image.fromarray(enlarged(np.dstack([COLOURS, alpha])))
    over_white = 255 - (255 - COLOURS) * (alpha / 255)
    palette = photo.quantize()
    keyed = np.where(alpha == 0, 255, COLOURS)
    key = palette.getpixel((0, 0))
    twelve_bits = COLOURS.astype(np.uint16) * 16
    jpeg = encode(photo)
    yield "jpeg", Kind(jpeg, COLOURS)
    yield "progressive jpeg", Kind(encode(photo, progressive=True), COLOURS)
    yield "grey jpeg", Kind(encode(grey), GREYS)
    yield "cmyk jpeg", Kind(encode(photo.convert("CMYK")), COLOURS)
    yield "jpeg with no end", Kind(jpeg[:-2], COLOURS, "Invalid JPEG data")
    yield "jpeg with broken exif", Kind(encode(photo, exif=b"Exif\0\0nonsense"), COLOURS)
    yield "jpeg with orientation 9", Kind(encode(photo, exif=exif_of(9)), COLOURS)
    xmp = b'<x tiff:Orientation="6"/>'
    yield "jpeg turned only in xmp", Kind(encode(photo, exif=Image.Exif().tobytes(), xmp=xmp), COLOURS)
    turned = encode(enlarged(STORED[6](COLOURS)), exif=exif_of(6))
    comments = (b"\xff\xfe" + (9002).to_bytes(2) + bytes(9000)) * 20
    yield "jpeg with late exif", Kind(turned[:2] + comments + b"\xff" + turned[2:], COLOURS)
    for kind, refusal in {"JPEG": None, "PNG": None, "WEBP": None, "AVIF": convert, "TIFF": convert}.items():
        for turn, stored in STORED.items():
            encoded = encode(enlarged(stored(COLOURS)), kind, exif=exif_of(turn, "<>"[turn % 2]))
            yield f"{kind} turned {turn}", Kind(encoded, COLOURS, refusal)
        if kind != "JPEG":
            yield f"{kind} with alpha", Kind(encode(clear, kind), over_white, refusal)
    yield "animated webp", Kind(encode(clear, "WEBP", save_all=True, append_images=[photo]), over_white)
    yield "palette png", Kind(encode(palette, "PNG"), COLOURS)
    yield "keyed palette png", Kind(encode(palette, "PNG", transparency=key), keyed)
    yield "keyed png", Kind(encode(photo, "PNG", transparency=photo.getpixel((0, 0))), keyed)
    yield (
        "grey png with alpha",
        Kind(encode(np.dstack([grey, 255 * (grey > 50)]).astype("u1"), "PNG"), lightened(GREYS)),
    )
    yield "1-bit png", Kind(encode(grey > 128, "PNG"), 255 * (GREYS > 128))
    for bits in 8, 12, 16:
        deep = grey.astype(np.uint16) << bits - 8
        yield f"{bits} bits in a grey png", Kind(encode(deep, "PNG"), GREYS)
        yield f"{bits} bits in a grey tiff", Kind(encode(deep, "TIFF"), GREYS, convert)
        yield f"{bits} bits in a 32-bit tiff", Kind(encode(deep.astype(np.int32), "TIFF"), GREYS, convert)
        yield f"{bits} bits in a colour png", Kind(deep_colour(COLOURS.astype("u2") << bits - 8, ".png"), COLOURS)
        yield (
            f"{bits} bits in a colour tiff",
            Kind(deep_colour(COLOURS.astype("u2") << bits - 8, ".tif"), COLOURS, convert),
        )
    yield "keyed deep png", Kind(encode(grey.astype("u2") * 256, "PNG", transparency=30 * 256), lightened(GREYS))
    yield (
        "deep png with alpha",
        Kind(deep_colour(np.dstack([twelve_bits, alpha.astype("u2") * 257]), ".png"), over_white),
    )
    yield (
        "turned deep png",
        Kind(with_png_chunk(deep_colour(STORED[6](twelve_bits), ".png"), b"eXIf", exif_of(6)[6:]), COLOURS),
    )
    for white in 1, 255:
        yield f"floats to {white}", Kind(encode((grey / 255 * white).astype(np.float32), "TIFF"), GREYS, convert)
    yield "gif", Kind(encode(palette, "GIF", comment="hello", duration=10, loop=0), COLOURS)
    yield "keyed gif", Kind(encode(palette, "GIF", transparency=key, comment="hello", loop=0), keyed, convert)
    yield "bmp", Kind(encode(photo, "BMP"), COLOURS)
    yield "palette bmp", Kind(encode(palette, "BMP"), COLOURS, convert)
    yield "ppm", Kind(encode(photo, "PPM"), COLOURS, convert)


def lightened(greys):
    return np.where(greys > 50, greys, 255)


KINDS = dict(every_kind())


def quarter_means(classes):
    """Its logits are the colours at the middle of each quarter, and then a 0 that lets a softmax be undone."""
    pool = keras.layers.AveragePooling2D(4, SIDE // 2)
    head = keras.layers.Dense(classes, kernel_initializer="identity")
    return keras.Sequential(
        [keras.Input((SIDE, SIDE, 3)), keras.layers.Cropping2D(6), pool, keras.layers.Flatten(), head]
    )


def colours_behind(probabilities):
    return 255 * np.log(np.divide(probabilities[:12], probabilities[12])).reshape(2, 2, 3)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """For each of the four, a function from a kind's name to the quarters that it sees."""
    root = tmp_path_factory.mktemp("kinds")
    files = {name: root / name for name in KINDS}
    for name, file in files.items():
        file.write_bytes(KINDS[name].encoded)
    # Each by itself, since the deep images of one set share their white.
    stored = {name: resize_to_all(kind.encoded, [SIDE])[0].content for name, kind in KINDS.items()}

    unit = Normalisation((0, 0, 0), (255, 255, 255))
    spec = ModelSpec("tests.serving.test_one_picture:quarter_means", tuple("abcdefghijklm"), (SIDE, SIDE, 3), unit)
    view = View(image_size=(SIDE, SIDE), crop="squash", crop_fraction=1)
    trained = Pretrained("toy", spec, tensors_of(build_model(spec)), view)
    predicted = dict(zip(files, predict(trained, list(files.values()), 13, 128), strict=True))
    served = tf.saved_model.load(export(trained, root / "export"))

    def in_prepare(name):
        return tf.io.decode_jpeg(stored[name], 3).numpy()[8::16, 8::16]

    def in_training(name):
        draw_crop(stored[name], (0, 0, SIDE, SIDE), 1, False, out := np.empty((SIDE, SIDE, 3), np.uint8))
        return out[8::16, 8::16]

    def in_predict(name):
        guesses = sorted(predicted[name]["predictions"], key=lambda it: it["label"])
        return colours_behind([it["probability"] for it in guesses])

    def in_export(name):
        outputs = served.signatures["serving_default"](image_bytes=tf.constant([KINDS[name].encoded]))
        return colours_behind(outputs["probabilities"].numpy()[0])

    return in_prepare, in_training, in_predict, in_export


@pytest.mark.parametrize("name", KINDS)
def test_all_four_see_the_picture_or_the_export_says_that_it_cannot(paths, name):
    (in_prepare, in_training, in_predict, in_export) = paths
    kind = KINDS[name]
    expected = np.broadcast_to(np.atleast_3d(kind.quarters), (2, 2, 3))
    for path in in_prepare, in_training, in_predict:
        np.testing.assert_allclose(path(name), expected, atol=5, err_msg=path.__name__)
    if kind.export_refusal:
        with pytest.raises(tf.errors.InvalidArgumentError, match=kind.export_refusal):
            in_export(name)
    else:
        np.testing.assert_allclose(in_export(name), in_predict(name), atol=1.5)
