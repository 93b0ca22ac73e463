"""Augmentations that follow the crop: shear, zoom, colour jitter and RandAugment (Cubuk et al. 2020)."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from hvdtrain.strategy.table import Phase

_GREY = (128, 128, 128)
_FIXED_DRAWS = 6


def _affine(
    image: Image.Image, a: float = 1, b: float = 0, c: float = 0, d: float = 0, e: float = 1, f: float = 0
) -> Image.Image:
    """Output (x, y) reads input (ax + by + c, dx + ey + f), both measured from the centre."""
    x, y = image.width / 2, image.height / 2
    matrix = (a, b, c + x - a * x - b * y, d, e, f + y - d * x - e * y)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=_GREY)


# Each takes a signed strength in [-1, 1]; 1 is magnitude 30. The ranges are AutoAugment's for ImageNet.
RANDAUGMENT: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, _: image,
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "rotate": lambda image, strength: image.rotate(30 * strength, Image.Resampling.BILINEAR, fillcolor=_GREY),
    "solarize": lambda image, strength: ImageOps.solarize(image, round(256 * (1 - abs(strength)))),
    "posterize": lambda image, strength: ImageOps.posterize(image, 8 - round(4 * abs(strength))),
    "color": lambda image, strength: ImageEnhance.Color(image).enhance(1 + 0.9 * strength),
    "contrast": lambda image, strength: ImageEnhance.Contrast(image).enhance(1 + 0.9 * strength),
    "brightness": lambda image, strength: ImageEnhance.Brightness(image).enhance(1 + 0.9 * strength),
    "sharpness": lambda image, strength: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * strength),
    "shear_x": lambda image, strength: _affine(image, b=0.3 * strength),
    "shear_y": lambda image, strength: _affine(image, d=0.3 * strength),
    "translate_x": lambda image, strength: _affine(image, c=round(150 / 331 * image.width * strength)),
    "translate_y": lambda image, strength: _affine(image, f=round(150 / 331 * image.height * strength)),
}


def effect_draws(phase: Phase) -> int:
    """How many uniform numbers `apply_effects` needs for an image; none if the phase has no effects."""
    if phase.randaugment:
        return _FIXED_DRAWS + 2 * phase.randaugment.layers
    return _FIXED_DRAWS if phase.shear or phase.zoom or phase.color_jitter else 0


def apply_effects(phase: Phase, pixels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    image = Image.fromarray(pixels)
    shear, zoom_x, zoom_y, *jitters = (2 * draws[:_FIXED_DRAWS] - 1).tolist()
    if phase.shear or phase.zoom:
        slant = math.tan(math.radians(phase.shear * shear))
        image = _affine(image, a=1 + phase.zoom * zoom_x, b=slant, e=1 + phase.zoom * zoom_y)
    if phase.color_jitter:
        enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
        for enhancer, jitter in zip(enhancers, jitters, strict=True):
            image = enhancer(image).enhance(1 + phase.color_jitter * jitter)
    if phase.randaugment:
        operations, strength = list(RANDAUGMENT.values()), phase.randaugment.magnitude / 30
        for choice, sign in draws[_FIXED_DRAWS:].reshape(-1, 2):
            image = operations[int(choice * len(operations))](image, strength if sign < 0.5 else -strength)
    return np.asarray(image)
