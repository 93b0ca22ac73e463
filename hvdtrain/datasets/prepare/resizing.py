"""Decodes an image once and encodes a JPEG for every size.

Ordinary JPEGs go directly through libjpeg-turbo, and Pillow decodes all other files.
"""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

from hvdtrain.datasets.images import (
    PROGRESSIVE_MARKER,
    WHITE,
    Header,
    decode,
    decode_shrunk,
    encode_jpeg,
    find_segment,
    read_header,
)

# A JPEG is decoded at a half, a quarter or an eighth of its size only if the resize filter must then still shrink it by
# at least this factor.
_DRAFT_MARGIN = 2
_METADATA_BYTES = 2048
# Antialiased bicubic. It is a third quicker than Lanczos, and the difference between them is far below JPEG's own
# error.
_BICUBIC = ResizeOptions(resize_alg=ResizeAlg.convolution(FilterType.catmull_rom), use_alpha=False)


class Jpeg(NamedTuple):
    content: bytes
    pixels: np.ndarray  # the pixels before encoding, with one channel or as RGBX
    white: int | None  # the white level that was used, for an image of more than 8 bits

    @property
    def height(self) -> int:
        return self.pixels.shape[0]

    @property
    def width(self) -> int:
        return self.pixels.shape[1]


def resize_to_all(encoded: bytes, sizes: Sequence[int], white: int | None = None) -> list[Jpeg]:
    """Returns a JPEG for each of `sizes`, which are lengths of the short side.

    Each size is resized from the next larger size. An image is never enlarged.
    """
    header = read_header(encoded)
    pixels, flawless, white = _decode(encoded, header, _DRAFT_MARGIN * max(sizes), white)
    shapes = [scaled_shape(header.height, header.width, size) for size in sizes]
    jpegs = {}
    for shape in sorted(set(shapes), reverse=True):
        if shape != pixels.shape[:2]:
            pixels = resize(pixels, *shape)
        keep = flawless and shape == (header.height, header.width) and _is_quick_to_read(encoded, header)
        jpegs[shape] = Jpeg(encoded if keep else encode_jpeg(pixels), pixels, white)
    return [jpegs[shape] for shape in shapes]


def scaled_shape(height: int, width: int, short_side: int) -> tuple[int, int]:
    scale = min(1, short_side / min(height, width))
    return round(height * scale), round(width * scale)


def _decode(encoded: bytes, header: Header, short_side: int, white: int | None) -> tuple[np.ndarray, bool, int | None]:
    """Returns the pixels, whether the file is a plain JPEG without errors, and the white level that was used.

    The pixels have one channel or four, because SIMD code resizes four channels faster than three.
    """
    if header.plain:
        spare = min(header.height, header.width) // short_side
        with suppress(ValueError, KeyError):
            return decode_shrunk(encoded, "GRAY" if header.grey else "RGBX", spare)[0], True, None
    image = decode(encoded, short_side, white)
    pixels = np.asarray(image)[..., None] if image.mode == "L" else np.asarray(image.convert("RGBX"))
    return pixels, False, image.info.get(WHITE) if header.deep else None


def _is_quick_to_read(jpeg: bytes, header: Header) -> bool:
    """Returns whether the JPEG is quick enough to read that it can be stored unchanged.

    Re-encoding loses quality, so it is worthwhile only for progressive files and files that are mostly metadata.
    """
    compact = len(jpeg) < _METADATA_BYTES + 3 * header.height * header.width
    return compact and not find_segment(jpeg, PROGRESSIVE_MARKER)


def resize(pixels: np.ndarray, height: int, width: int, options: ResizeOptions = _BICUBIC) -> np.ndarray:
    kind = PixelType.U8 if pixels.shape[2] == 1 else PixelType.U8x4
    resized = ImageData(width, height, kind)
    _resizer().resize(ImageData(pixels.shape[1], pixels.shape[0], kind, pixels.tobytes()), resized, options)
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(height, width, -1)


@functools.cache
def _resizer() -> Resizer:
    # Allocate and free one large block. After that, glibc keeps freed memory instead of faulting in new pages for every
    # image.
    np.empty(24 << 20, np.uint8)
    return Resizer()
