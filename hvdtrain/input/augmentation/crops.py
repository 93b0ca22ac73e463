"""Inception-style random crops, drawn for a whole batch before any image is decoded."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from hvdtrain.strategy.table import Phase

_ATTEMPTS = 10
CROP_DRAWS = 2 * _ATTEMPTS + 3
LEFT_RIGHT = 1
UPSIDE_DOWN = 2

Column = TypeVar("Column")


class Crop(NamedTuple, Generic[Column]):
    """Names the columns of an array of crops, or the numbers in one of its rows."""

    slot: Column  # the number of the cache slot that holds the decoded image
    offset: Column  # where that slot starts in the cache, in bytes, or NO_SLOT
    shrink: Column  # the factor by which the JPEG decoder downscales the image
    flips: Column  # LEFT_RIGHT and UPSIDE_DOWN, as bits
    image_width: Column
    top: Column
    left: Column
    height: Column
    width: Column

    @property
    def window(self) -> tuple[Column, Column, Column, Column]:
        return self.top, self.left, self.height, self.width


def random_windows(sizes: np.ndarray, phase: Phase, draws: np.ndarray) -> np.ndarray:
    """Returns a random crop window for each image, as rows of top, left, height and width.

    `draws` holds uniform random numbers, a row for each image. `crop_aspect` is relative to the output's aspect
    ratio."""
    if phase.crop_area[0] == 1:
        return np.hstack([np.zeros_like(sizes), sizes]).astype(np.int32)
    on_canvas = _on_square if phase.crop_canvas == "square" else _on_image
    extent, where = on_canvas(sizes, phase, draws)
    return np.hstack([np.floor(where * (sizes - extent + 1)), extent]).astype(np.int32)


def _on_image(sizes: np.ndarray, phase: Phase, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Samples windows as torchvision does: a uniform area and a log-uniform aspect ratio, until the window fits.

    Returns each window's height and width, and its position as fractions of the room that is left around it."""
    image_height = sizes[:, :1].astype(float)
    image_width = sizes[:, 1:].astype(float)
    narrowest, widest = np.array(phase.crop_aspect) * phase.image_size[1] / phase.image_size[0]
    smallest, largest = phase.crop_area
    area = image_height * image_width * (smallest + (largest - smallest) * draws[:, :_ATTEMPTS])
    aspect = narrowest * (widest / narrowest) ** draws[:, _ATTEMPTS : 2 * _ATTEMPTS]
    # After the attempts comes one that always fits: the largest central window of an allowed shape.
    heights = np.hstack([np.sqrt(area / aspect), np.minimum(image_height, image_width / narrowest)]).round().clip(1)
    widths = np.hstack([np.sqrt(area * aspect), np.minimum(image_width, image_height * widest)]).round().clip(1)
    chosen = np.argmax((heights <= image_height) & (widths <= image_width), axis=1)[:, None]
    extent = np.hstack([np.take_along_axis(heights, chosen, 1), np.take_along_axis(widths, chosen, 1)])
    return extent, np.where(chosen == _ATTEMPTS, 0.5, draws[:, -3:-1])


def _on_square(sizes: np.ndarray, phase: Phase, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Samples windows as TensorFlow's sample_distorted_bounding_box does, and returns them like `_on_image`.

    It draws a uniform aspect ratio, then a uniform height among those that fit in a unit square. The square is then
    stretched over the image, so the crop is distorted in the same way as with `eval.crop: squash`."""
    (narrowest, widest) = phase.crop_aspect
    (smallest, largest) = phase.crop_area
    narrowest, widest = np.clip([narrowest, widest], smallest, 1 / smallest)  # beyond these, no window fits
    aspect = narrowest + (widest - narrowest) * draws[:, 0]
    lowest = np.sqrt(smallest / aspect)
    highest = np.minimum(np.sqrt(largest / aspect), np.minimum(1, 1 / aspect))
    height = lowest + (highest - lowest) * draws[:, 1]
    return (sizes * np.stack([height, height * aspect], axis=1)).round().clip(1, sizes), draws[:, -3:-1]


def random_flips(phase: Phase, draws: np.ndarray, vertical_draws: np.ndarray) -> np.ndarray:
    left_right = (draws < 0.5) & bool(phase.flip)
    upside_down = (vertical_draws < 0.5) & phase.flip_vertical
    return LEFT_RIGHT * left_right + UPSIDE_DOWN * upside_down
