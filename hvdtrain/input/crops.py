"""Inception-style random crops, drawn for a whole batch before any image is decoded."""

import numpy as np

from hvdtrain.strategy.table import Phase

_ATTEMPTS = 10
CROP_DRAWS = 2 * _ATTEMPTS + 3


def random_windows(sizes: np.ndarray, phase: Phase, draws: np.ndarray) -> np.ndarray:
    """Rows of top, left, height, width. `crop_aspect` is relative to the output's own shape."""
    if phase.crop_area[0] == 1:
        return np.hstack([np.zeros_like(sizes), sizes]).astype(np.int32)
    image_height, image_width = sizes[:, :1].astype(float), sizes[:, 1:].astype(float)
    narrowest, widest = np.array(phase.crop_aspect) * phase.image_size[1] / phase.image_size[0]
    smallest, largest = phase.crop_area
    area = image_height * image_width * (smallest + (largest - smallest) * draws[:, :_ATTEMPTS])
    aspect = narrowest * (widest / narrowest) ** draws[:, _ATTEMPTS : 2 * _ATTEMPTS]
    # After the attempts comes one that always fits: the largest central window of an allowed shape.
    heights = np.hstack([np.sqrt(area / aspect), np.minimum(image_height, image_width / narrowest)]).round().clip(1)
    widths = np.hstack([np.sqrt(area * aspect), np.minimum(image_width, image_height * widest)]).round().clip(1)
    chosen = np.argmax((heights <= image_height) & (widths <= image_width), axis=1)[:, None]
    extent = np.hstack([np.take_along_axis(heights, chosen, 1), np.take_along_axis(widths, chosen, 1)])
    where = np.where(chosen == _ATTEMPTS, 0.5, draws[:, -3:-1])
    return np.hstack([np.floor(where * (sizes - extent + 1)), extent]).astype(np.int32)


def random_flips(phase: Phase, draws: np.ndarray) -> np.ndarray:
    return (draws[:, -1] < 0.5) & phase.flip
