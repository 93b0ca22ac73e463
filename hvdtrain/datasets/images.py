"""The one rule that turns an image file into pixels, for `prepare`, training and prediction.

The format is told by content. EXIF orientation is applied, transparency is laid over white, 16 bits are scaled
to 8, CMYK becomes RGB, and colour profiles are ignored.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from hvdtrain.errors import InputError

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_500  # what libjpeg can write
SIGNATURE_BYTES = 16

# Pillow knows many more, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0\0\0|GIF8[79]a|II\*\0|MM\0\*|P[56]\s+[\d#]", re.S
)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SMALL_SIDE = 96

# Odd metadata is common and harmless, and the pixel limit here is stricter than Pillow's.
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnreadableImage(InputError):
    """Says only the cause, such as "is not an image"; the caller knows the place."""


class Header(NamedTuple):
    height: int  # once upright
    width: int
    plain: bool  # a whole, upright, grey or colour JPEG, which TensorFlow decodes as `decode` does
    progressive: bool


def has_image_signature(start: bytes) -> bool:
    return _SIGNATURE.match(start) is not None


def read_header(encoded: bytes) -> Header:
    with _opened(encoded) as image:
        orientation = _orientation(image)
        width, height = image.size[::-1] if orientation >= 5 else image.size
        whole_jpeg = image.format in ("JPEG", "MPO") and encoded.endswith(b"\xff\xd9")
        plain = whole_jpeg and image.mode in ("L", "RGB") and orientation == 1
        return Header(height, width, plain, "progressive" in image.info)


def decode(encoded: bytes, short_side: int | None = None) -> Image.Image:
    """An upright image of mode L or RGB. A large JPEG may come out smaller, but never under `short_side`."""
    with _opened(encoded) as image:
        orientation = _orientation(image)
        if short_side:
            image.draft(None, (short_side, short_side))
        image.load()
        flat = _grey_or_rgb(image)
        return flat.transpose(_TURNS[orientation]) if orientation in _TURNS else flat


def decode_rgb(encoded: bytes) -> np.ndarray:
    """uint8, height x width x 3, at full size."""
    return np.array(decode(encoded).convert("RGB"))


def encode_jpeg(image: Image.Image) -> bytes:
    """Baseline JPEG. Small images have no detail to spare, so they keep full chroma and get a higher quality."""
    small = min(image.size) <= _SMALL_SIDE
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=97 if small else 91, subsampling="4:4:4" if small else "4:2:0", comment=b"")
    return buffer.getvalue()


@contextmanager
def _opened(encoded: bytes) -> Iterator[Image.Image]:
    too_large = f"is larger than the limit of {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side"
    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise UnreadableImage(f"{too_large} ({image.width} x {image.height})")
        yield image
    except (UnreadableImage, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(too_large) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"is not an image ({', '.join(_FORMATS)})" if encoded else "is empty") from error
    except Exception as error:  # Pillow's decoders raise many kinds for bad bytes
        raise UnreadableImage(f"is a damaged image ({error})") from error


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:  # so also for TIFF, which Pillow turns by itself
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # broken metadata is no reason to lose the picture
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TURNS else 1


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion clips at 255
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
