"""Deterministic operations on one uint8 image.

Published recipes define them by Pillow's functions. Here each is a lookup table or a vectorised OpenCV call, which is
several times cheaper. The tables give Pillow's values exactly; the OpenCV calls round where Pillow truncates."""

import math

import cv2
import numpy as np

Colour = tuple[int, int, int]

IMAGENET_MEAN: Colour = (124, 116, 104)
GREY: Colour = (128, 128, 128)
_LEVELS = np.arange(256)
LUMA = np.array([0.299, 0.587, 0.114])


def look_up(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Maps every pixel through `table`, which has 256 rows of either one value or one value for each channel."""
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8)[None])


def autocontrast(image: np.ndarray) -> np.ndarray:
    # Reducing one axis at a time is far quicker than reducing both at once.
    darkest = image.min(axis=0).min(axis=0)
    brightest = image.max(axis=0).max(axis=0)
    scale = 255 / (brightest - darkest).clip(1)
    return look_up(image, np.where(brightest > darkest, _LEVELS[:, None] * scale - darkest * scale, _LEVELS[:, None]))


def equalize(image: np.ndarray) -> np.ndarray:
    tables = []
    for channel in range(3):
        counts = cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel().astype(int)
        step = counts[counts > 0][:-1].sum() // 255
        tables.append((counts.cumsum() - counts + step // 2) // step if step else _LEVELS)
    return look_up(image, np.stack(tables, axis=1))


def _away_from(image: np.ndarray, level: int, factor: float) -> np.ndarray:
    return look_up(image, level + factor * (_LEVELS.astype(np.float32) - level))


def brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return _away_from(image, 0, factor)


def contrast(image: np.ndarray, factor: float) -> np.ndarray:
    return _away_from(image, int(cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0] + 0.5), factor)


def saturation(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * LUMA)


def sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    blurred_share = (1 - factor) * 9 / 13  # Pillow's smoothing is a 3x3 box filter with a centre weight of 5
    result = cv2.addWeighted(image, 1 - blurred_share, cv2.blur(image, (3, 3)), blurred_share, 0)
    result[[0, -1]] = image[[0, -1]]
    result[:, [0, -1]] = image[:, [0, -1]]
    return result


def blur(image: np.ndarray, deviation: float) -> np.ndarray:
    """Applies Pillow's Gaussian blur in a single pass.

    Pillow makes three passes of a box filter with fractional weights at its ends (Gwosdek et al. 2011). They are
    combined into one kernel here."""
    variance = deviation**2 / 3
    reach = int((math.sqrt(12 * variance + 1) - 1) / 2)
    end = (2 * reach + 1) * (3 * variance - reach * (reach + 1)) / (6 * ((reach + 1) ** 2 - variance))
    box = np.array([end, *[1] * (2 * reach + 1), end])
    kernel = np.convolve(np.convolve(box, box), box) / box.sum() ** 3
    return cv2.sepFilter2D(image, -1, kernel, kernel, borderType=cv2.BORDER_REFLECT)


def affine(
    image: np.ndarray,
    a: float = 1,
    b: float = 0,
    c: float = 0,
    d: float = 0,
    e: float = 1,
    f: float = 0,
    fill: Colour = GREY,
) -> np.ndarray:
    """Warps the image: output pixel (x, y) is input pixel (ax + by + c, dx + ey + f), measured from the centre."""
    height, width, _ = image.shape
    x = (width - 1) / 2
    y = (height - 1) / 2
    matrix = np.array([[a, b, c + x - a * x - b * y], [d, e, f + y - d * x - e * y]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    if (a, b, d, e) == (1, 0, 0, 1):
        return cv2.warpAffine(image, matrix, (width, height), flags=flags, borderValue=fill)
    # Warping four channels is up to three times as quick, conversions included.
    warped = cv2.warpAffine(
        cv2.cvtColor(image, cv2.COLOR_RGB2RGBA), matrix, (width, height), flags=flags, borderValue=fill
    )
    return cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB)


def solarize(image: np.ndarray, threshold: int) -> np.ndarray:
    return image ^ cv2.threshold(image, threshold - 1, 255, cv2.THRESH_BINARY)[1]


def brighten_shadows(image: np.ndarray, levels: int) -> np.ndarray:
    return look_up(image, _LEVELS + levels * (_LEVELS < 128))


def posterize(image: np.ndarray, dropped_bits: int) -> np.ndarray:
    return image & np.uint8(256 - 2**dropped_bits)
