"""Tells whether two images show the same picture, although one was resized or encoded again.

Thumbnails rule out nearly all pairs cheaply. The few that remain are compared pixel by pixel. Levels are out of 255.
"""

from collections.abc import Sequence

import numpy as np
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions

from hvdtrain.datasets.images import decode_shrunk
from hvdtrain.datasets.prepare.resizing import Jpeg, resize

THUMBNAIL_SIDE = 8
# Root mean square. Resizing and JPEG stay below it; the look-alike items of Fashion-MNIST begin just above.
THUMBNAIL_TOLERANCE = 3
_SMOOTH = ResizeOptions(resize_alg=ResizeAlg.convolution(FilterType.bilinear), use_alpha=False)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_BLANK_RANGE = 2
_GREY_CHROMA = 2
_PIXEL_TOLERANCE = 12
_LARGE_SIDE = 96


def thumbnail_of(jpegs: Sequence[Jpeg]) -> np.ndarray:
    """From the smallest of an image's ascending sizes that has detail to spare."""
    large_enough = (jpeg for jpeg in jpegs if min(jpeg.pixels.shape[:2]) >= 4 * THUMBNAIL_SIDE)
    return resize(next(large_enough, jpegs[-1]).pixels, THUMBNAIL_SIDE, THUMBNAIL_SIDE, _SMOOTH)


def luma(pixels: np.ndarray) -> np.ndarray:
    # Not a matrix product, whose rounding differs between processors.
    return pixels[..., 0] * _LUMA[0] + pixels[..., 1] * _LUMA[1] + pixels[..., 2] * _LUMA[2]


def is_blank(jpeg: bytes) -> bool:
    """Whether it is of one flat colour, and so shows nothing that a model could remember."""
    return bool(np.ptp(_decode(jpeg), axis=(0, 1)).max() <= _BLANK_RANGE)


def show_the_same(jpeg: bytes, other: bytes) -> bool:
    """Compares them below the size of the smaller, where little is left of what filters and encoders do.

    The difference must be small beside the picture's own detail, and at no one place much larger, which keeps apart
    two frames that differ by a small object.
    """
    decoded = _decode(jpeg), _decode(other)
    shape = np.minimum(decoded[0].shape[:2], decoded[1].shape[:2])
    height, width = np.maximum(shape // (3 if shape.min() >= _LARGE_SIDE else 2), 2).tolist()
    first, second = (resize(pixels, height, width, _SMOOTH)[..., :3].astype(np.float32) for pixels in decoded)
    lumas = luma(first), luma(second)
    mean = (lumas[0] + lumas[1]) / 2
    if np.ptp(mean) <= _BLANK_RANGE:
        return False
    detail = np.sqrt((np.square(np.diff(mean, axis=0)).mean() + np.square(np.diff(mean, axis=1)).mean()) / 2)
    if np.sqrt(np.square(lumas[0] - lumas[1]).mean()) > 0.25 * detail + min(1, 0.05 * mean.std()):
        return False
    if not _agree_everywhere(*lumas, share_of_edges=0.25):
        return False
    # Red and blue, less the luma. JPEG keeps them at half the resolution, and a grey copy has lost them.
    chromas = first[..., ::2] - lumas[0][..., None], second[..., ::2] - lumas[1][..., None]
    has_grey = any(np.abs(chroma).max() <= _GREY_CHROMA for chroma in chromas)
    return has_grey or _agree_everywhere(*chromas, share_of_edges=0.5)


def _agree_everywhere(first: np.ndarray, second: np.ndarray, share_of_edges: float) -> bool:
    """Filters move an edge a little, so each pixel may also differ by a share of the range among its neighbours."""
    low = high = np.pad((first + second) / 2, [(1, 1), (1, 1), (0, 0)][: first.ndim], "edge")
    for _ in range(2):  # down the columns, then along the rows
        low = np.minimum(np.minimum(low[:-2], low[1:-1]), low[2:]).swapaxes(0, 1)
        high = np.maximum(np.maximum(high[:-2], high[1:-1]), high[2:]).swapaxes(0, 1)
    return bool((np.abs(first - second) <= _PIXEL_TOLERANCE + share_of_edges * (high - low)).all())


def _decode(jpeg: bytes) -> np.ndarray:
    return decode_shrunk(jpeg, "RGBX", 1)[0]
