"""Random erasing (Zhong et al. 2020), as in timm's recipes: one box is filled with per-pixel noise."""

import math
from statistics import NormalDist

import numpy as np

from hvdtrain.input.augmentation.operations import IMAGENET_MEAN, look_up
from hvdtrain.input.randomness import key, random_bytes

_ATTEMPTS = 10
ERASING_DRAWS = 4 + 2 * _ATTEMPTS
_SMALLEST_AREA = 0.02
_LARGEST_AREA = 1 / 3
_FLATTEST = 0.3
_IMAGENET_STD = (58.395, 57.12, 57.375)
# A lookup table from a uniform random byte to a pixel value that is standard normal after normalisation, apart from
# being clipped to 0-255.
NOISE = np.rint(IMAGENET_MEAN + np.outer([NormalDist().inv_cdf((it + 0.5) / 256) for it in range(256)], _IMAGENET_STD))


def erased(image: np.ndarray, probability: float, draws: list[float]) -> np.ndarray:
    if not (erasure := drawn_erasure(image.shape[0], image.shape[1], probability, draws)):
        return image
    noise_key, top, left, height, width = erasure
    uniform = random_bytes(np.uint64(noise_key), 3 * height * width).reshape(height, width, 3)
    image = image.copy()
    image[top : top + height, left : left + width] = look_up(uniform, NOISE)
    return image


def drawn_erasure(height: int, width: int, probability: float, draws: list[float]) -> tuple[int, ...] | None:
    """Returns the noise's random key and the box's top, left, height and width, or None if nothing is erased."""
    if draws[0] >= probability or not (box := random_box(height, width, draws[2:])):
        return None
    return int(key(int(draws[1] * 2**52))), *box


def random_box(image_height: int, image_width: int, draws: list[float]) -> tuple[int, int, int, int] | None:
    """Returns a random box as top, left, height and width, or None if no attempt gives a usable one.

    It draws a uniform area and a log-uniform aspect ratio, until the box fits in the image."""
    down, across, *attempts = draws
    for size, shape in zip(attempts[::2], attempts[1::2], strict=True):
        area = image_height * image_width * (_SMALLEST_AREA + (_LARGEST_AREA - _SMALLEST_AREA) * size)
        aspect = _FLATTEST ** (1 - 2 * shape)
        height = round(math.sqrt(area * aspect))
        width = round(math.sqrt(area / aspect))
        if height < image_height and width < image_width:
            top = int(down * (image_height - height + 1))
            left = int(across * (image_width - width + 1))
            return (top, left, height, width) if height and width else None
    return None
