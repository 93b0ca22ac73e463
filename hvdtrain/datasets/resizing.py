"""One decode, then a JPEG for every size."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from cykooz_resizer import Resizer
from PIL import Image

from hvdtrain.datasets.images import decode, encode_jpeg, read_header

# A JPEG is decoded at a half, a quarter or an eighth only while Lanczos still has this much left to do.
_DRAFT_MARGIN = 2
_METADATA_BYTES = 2048


class Jpeg(NamedTuple):
    content: bytes
    height: int
    width: int
    grey: bool


def resize_to_all(encoded: bytes, sizes: Sequence[int]) -> list[Jpeg]:
    """Each size is a short side. An image is never enlarged."""
    header = read_header(encoded)
    image = decode(encoded, _DRAFT_MARGIN * max(sizes))
    # Encoding again would only lose quality, unless the file is slow to decode or mostly metadata.
    reusable = (
        header.plain and not header.progressive and len(encoded) < _METADATA_BYTES + 3 * header.height * header.width
    )
    shapes = [scaled_shape(header.height, header.width, size) for size in sizes]
    jpegs = {}
    for height, width in sorted(set(shapes), reverse=True):
        if (width, height) != image.size:
            image = _lanczos(image, width, height)
        unchanged = (height, width) == (header.height, header.width)
        content = encoded if unchanged and reusable else encode_jpeg(image)
        jpegs[height, width] = Jpeg(content, height, width, image.mode == "L")
    return [jpegs[shape] for shape in shapes]


def scaled_shape(height: int, width: int, short_side: int) -> tuple[int, int]:
    scale = min(1, short_side / min(height, width))
    return round(height * scale), round(width * scale)


def _lanczos(image: Image.Image, width: int, height: int) -> Image.Image:
    """Pillow's filter, in SIMD."""
    resized = Image.new(image.mode, (width, height))
    _resizer().resize_pil(image, resized)
    return resized


@functools.cache
def _resizer() -> Resizer:
    return Resizer()
