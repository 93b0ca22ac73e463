"""Decides whether two images show the same picture, even if one of them was resized or re-encoded.

Thumbnails rule out nearly all pairs cheaply. The few pairs that remain are compared pixel by pixel. Pixel values and
tolerances are on a scale of 0 to 255.
"""

from collections.abc import Sequence

import numpy as np
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions

from hvdtrain.datasets.images import decode_shrunk
from hvdtrain.datasets.prepare.resizing import Jpeg, resize

THUMBNAIL_SIDE = 8
# The largest root mean square difference between the thumbnails of two copies. Resizing and JPEG encoding stay below
# it, and the differences between look-alike items of Fashion-MNIST begin just above it.
THUMBNAIL_TOLERANCE = 3
_SMOOTH = ResizeOptions(resize_alg=ResizeAlg.convolution(FilterType.bilinear), use_alpha=False)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_BLANK_RANGE = 2
_GREY_CHROMA = 2
_PIXEL_TOLERANCE = 12
_LARGE_SIDE = 96


def thumbnail_of(jpegs: Sequence[Jpeg]) -> np.ndarray:
    """Returns a thumbnail made from the smallest JPEG that has enough detail. `jpegs` is in ascending size."""
    large_enough = (jpeg for jpeg in jpegs if min(jpeg.pixels.shape[:2]) >= 4 * THUMBNAIL_SIDE)
    return resize(next(large_enough, jpegs[-1]).pixels, THUMBNAIL_SIDE, THUMBNAIL_SIDE, _SMOOTH)


def luma(pixels: np.ndarray) -> np.ndarray:
    # A matrix product is avoided because its rounding differs between processors.
    return pixels[..., 0] * _LUMA[0] + pixels[..., 1] * _LUMA[1] + pixels[..., 2] * _LUMA[2]


def is_blank(jpeg: bytes) -> bool:
    """Returns whether the image is one flat colour, and so shows nothing that a model could memorise."""
    return bool(np.ptp(_decode(jpeg), axis=(0, 1)).max() <= _BLANK_RANGE)


def show_the_same(jpeg: bytes, other: bytes) -> bool:
    """Returns whether two JPEGs show the same picture.

    Both are downscaled to below the size of the smaller image, which removes most artefacts of filters and encoders.
    The overall difference must be small compared with the picture's own detail. No local difference may be much larger,
    which distinguishes two frames that differ by a small object.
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
    # Chroma is red and blue minus the luma. JPEG stores it at half the resolution, and a grey copy has none.
    chromas = first[..., ::2] - lumas[0][..., None], second[..., ::2] - lumas[1][..., None]
    has_grey = any(np.abs(chroma).max() <= _GREY_CHROMA for chroma in chromas)
    return has_grey or _agree_everywhere(*chromas, share_of_edges=0.5)


def _agree_everywhere(first: np.ndarray, second: np.ndarray, share_of_edges: float) -> bool:
    """Returns whether two images agree at every pixel, within a tolerance.

    Resampling filters shift edges slightly, so the tolerance grows by `share_of_edges` times the range of values among
    the pixel's neighbours.
    """
    low = high = np.pad((first + second) / 2, [(1, 1), (1, 1), (0, 0)][: first.ndim], "edge")
    for _ in range(2):  # down the columns, then along the rows
        low = np.minimum(np.minimum(low[:-2], low[1:-1]), low[2:]).swapaxes(0, 1)
        high = np.maximum(np.maximum(high[:-2], high[1:-1]), high[2:]).swapaxes(0, 1)
    return bool((np.abs(first - second) <= _PIXEL_TOLERANCE + share_of_edges * (high - low)).all())


def _decode(jpeg: bytes) -> np.ndarray:
    return decode_shrunk(jpeg, "RGBX", 1)[0]
