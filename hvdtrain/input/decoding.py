"""Decodes a JPEG, and crops, resizes and flips it for training."""

from collections.abc import Sequence

import cv2
import numpy as np

from hvdtrain.datasets.images import decode_rgb, decode_shrunk, find_segment
from hvdtrain.input.augmentation.crops import LEFT_RIGHT, UPSIDE_DOWN

_BASELINE_FRAME = b"\xff\xc0"  # followed by its length, the precision and then the height

cv2.setNumThreads(0)  # the images are already spread over the cores


def shrinks_for(extents: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Returns the factor (1, 2, 4 or 8) by which the decoder can downscale each window and keep it at least `size`.

    `extents` holds the windows' heights and widths."""
    spare = (extents // size).min(axis=1)
    return np.array([1, 1, 2, 2, 4, 4, 4, 4, 8])[spare.clip(max=8)]


def draw_crop(jpeg: bytes, window: Sequence[int], shrink: int, flips: int, out: np.ndarray) -> None:
    """Decodes the window (top, left, height, width), and resizes and flips it into `out`. Raises UnreadableImage."""
    top, _, height, _ = window
    try:
        pixels = _decode(_ending_at(jpeg, top + height), shrink, strict=False)
    except (ValueError, KeyError):  # damaged, or with chroma subsampling that only Pillow reads
        pixels = decode_rgb(jpeg)
        shrink = 1
    resize_into(cut(pixels, window, shrink), flips, out)


def cut(pixels: np.ndarray, window: Sequence[int], shrink: int) -> np.ndarray:
    top, left, height, width = window
    return pixels[top // shrink :, left // shrink :][: height // shrink, : width // shrink]


def decode_flawless(jpeg: bytes, shrink: int) -> np.ndarray | None:
    """Decodes the whole image to the same pixels that `draw_crop` takes its windows from.

    Returns None if the decoder gives any warning or error, since its output for a flawed file may depend on the
    window."""
    try:
        return _decode(jpeg, shrink, strict=True)
    except (ValueError, KeyError):
        return None


def resize_into(crop: np.ndarray, flips: int, out: np.ndarray) -> None:
    cv2.resize(crop, out.shape[1::-1], out, interpolation=cv2.INTER_LINEAR)
    if flips & LEFT_RIGHT:
        cv2.flip(out, 1, out)
    if flips & UPSIDE_DOWN:
        cv2.flip(out, 0, out)


def _decode(jpeg: bytes, shrink: int, strict: bool) -> np.ndarray:
    # Repeating chroma instead of interpolating it saves 6% of the decoding, and costs 0.4 of 38 dB PSNR.
    return decode_shrunk(jpeg, "RGB", shrink, strict=strict, fastupsample=True)[0]


def _ending_at(jpeg: bytes, bottom: int) -> bytes:
    """Returns the JPEG with the height in its header lowered to `bottom`, so that the decoder skips the rows below.

    Most of the decoder's time goes into Huffman codes, which must be read from the start. So the rows above a window
    and the columns beside it cannot be skipped."""
    at = find_segment(jpeg, _BASELINE_FRAME[1])
    if at is None or not jpeg.startswith(_BASELINE_FRAME, at):
        return jpeg
    return b"".join((jpeg[: at + 5], bottom.to_bytes(2), memoryview(jpeg)[at + 7 :]))
