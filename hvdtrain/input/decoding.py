"""From a JPEG to a training crop. Both libraries release the GIL, so Python threads can share the work."""

import cv2
import numpy as np

from hvdtrain.datasets.images import decode_rgb, decode_shrunk, find_segment

_BASELINE_FRAME = b"\xff\xc0"  # followed by its length, the precision and then the height

cv2.setNumThreads(0)  # the images are already spread over the cores


def draw_crop(jpeg: bytes, window: list[int], flip: bool, out: np.ndarray) -> None:
    """Scales the window (top, left, height, width) into `out`. Raises UnreadableImage."""
    top, left, height, width = window
    spare = min(height // out.shape[0], width // out.shape[1])
    try:
        # Repeating chroma instead of interpolating it saves 6% of the decoding, and costs 0.4 dB in 38.
        pixels, shrink = decode_shrunk(_ending_at(jpeg, top + height), "RGB", spare, strict=False, fastupsample=True)
    except (ValueError, KeyError):  # damaged, or sampled in a way that only Pillow reads
        pixels, shrink = decode_rgb(jpeg), 1
    crop = pixels[top // shrink :, left // shrink :][: height // shrink, : width // shrink]
    cv2.resize(crop, out.shape[1::-1], out, interpolation=cv2.INTER_LINEAR)
    if flip:
        cv2.flip(out, 1, out)


def _ending_at(jpeg: bytes, bottom: int) -> bytes:
    """Lowers the height in the header, so that the decoder skips the rows below. Most of its time goes into Huffman
    codes, which must be read from the start: the rows above and the columns beside a window cannot be skipped."""
    at = find_segment(jpeg, _BASELINE_FRAME[1])
    if at is None or not jpeg.startswith(_BASELINE_FRAME, at):
        return jpeg
    return b"".join((jpeg[: at + 5], bottom.to_bytes(2), memoryview(jpeg)[at + 7 :]))
