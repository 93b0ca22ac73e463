"""The one rule that turns an image file into pixels, for `prepare`, training and prediction.

The format is told by content. EXIF orientation is applied, transparency is laid over white, deeper samples are
scaled to 8 bits, CMYK becomes RGB, and colour profiles are ignored.
"""

import functools
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError

from hvdtrain.datasets.deep_pixels import UNIT_WHITE, WHOLE_WHITES, UnknownRange, lowest_white, to_8_bits
from hvdtrain.errors import InputError
from hvdtrain.terminal import warn

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_500  # what libjpeg can write
SIGNATURE_BYTES = 16
WHITE = "hvdtrain white"  # in the `info` of a decoded deep image whose file states none: the white that was taken

# Pillow knows many more, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|....ftypavi[fs]|BM....\0\0\0\0|GIF8[79]a|II\*\0|MM\0\*|P[56]\s+[\d#]", re.S
)
_EXIF_MARKER = 0xE1
_SCAN_MARKER = 0xDA
PROGRESSIVE_MARKER = 0xC2
_JPEG_START = b"\xff\xd8\xff"
_JPEG_SCAN = b"\xff\xda"
_JPEG_END = b"\xff\xd9"
_SMALL_SIDE = 96
_SHRINKS = (8, 4, 2)  # the ratios for which libjpeg-turbo has SIMD
_TOO_LARGE = f"is larger than the limit of {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side"

# Odd metadata is common and harmless, and the pixel limit here is stricter than Pillow's.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Pillow refuses a PNG whose colour profile or XMP unpacks to over 1 MiB. Its limit for all text together stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


class UnreadableImage(InputError):
    """Says only the cause, such as "is not an image"; the caller knows the place."""


class Header(NamedTuple):
    height: int  # once upright
    width: int
    plain: bool  # a whole, upright, grey or colour JPEG, which TensorFlow decodes as `decode` does
    grey: bool
    deep: bool = False  # more than 8 bits a sample


def has_image_signature(start: bytes) -> bool:
    return _SIGNATURE.match(start) is not None


def find_segment(jpeg: bytes, marker: int) -> int | None:
    """The offset of a segment in a JPEG's header, or of the place where the header turns irregular."""
    at = 2
    while at + 4 <= len(jpeg) and jpeg[at] == 0xFF and jpeg[at + 1] not in (marker, 0xFF):
        if jpeg[at + 1] == _SCAN_MARKER:
            return None
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4], "big")
    return at


def read_header(encoded: bytes) -> Header:
    whole = encoded.endswith(_JPEG_END)
    if whole and not find_segment(encoded, _EXIF_MARKER):  # most files; several times quicker than Pillow
        with suppress(ValueError, KeyError):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(encoded)
            if colours in ("YCbCr", "Gray"):
                _check_size(width, height)
                return Header(height, width, True, colours == "Gray")
    with _opened(encoded) as image:
        orientation = _orientation(image)
        width, height = image.size[::-1] if orientation >= 5 else image.size
        plain = whole and image.format in ("JPEG", "MPO") and image.mode in ("L", "RGB") and orientation == 1
        return Header(height, width, plain, image.mode == "L", _is_deep_grey(image) or _is_deep_colour(image))


def decode(encoded: bytes, short_side: int | None = None, white: int | None = None) -> Image.Image:
    """An upright image of mode L or RGB. A large JPEG may come out smaller, but never under `short_side`.

    `white` is the data set's, for samples of more than 8 bits. Without it, the lowest that fits this image is taken.
    """
    with _opened(_with_end_marker(encoded)) as image:
        orientation = _orientation(image)
        is_deep_colour = _is_deep_colour(image)
        if short_side:
            image.draft(None, (short_side, short_side))
        image.load()
        if is_deep_colour:
            return _deep_colour(encoded, _upright(image, orientation), white)
        if _is_deep_grey(image):
            return _deep_grey(_upright(image, orientation), white)
        return _grey_or_rgb(_upright(image, orientation))


def decode_rgb(encoded: bytes, white: int | None = None) -> np.ndarray:
    """uint8, height x width x 3, at full size."""
    image = decode(encoded, white=white)
    if not white and image.info.get(WHITE) in WHOLE_WHITES[:-1]:
        _warn_of_guess(image.info[WHITE])
    return np.array(image.convert("RGB"))


def decode_shrunk(jpeg: bytes, colours: str, at_most: int, **options: bool) -> tuple[np.ndarray, int]:
    """A plain JPEG with its sides divided by up to `at_most`, which the decoder does cheaply; and that divisor."""
    shrink = next((ratio for ratio in _SHRINKS if ratio <= at_most), 1)
    smallest = {}
    if shrink > 1:
        height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
        smallest = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)}
    return simplejpeg.decode_jpeg(jpeg, colours, **smallest, **options), shrink


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Baseline JPEG. Small images have no detail to spare, so they keep full chroma and get a higher quality."""
    colours = {1: "GRAY", 3: "RGB", 4: "RGBX"}[pixels.shape[2]]
    quality, chroma = (97, "444") if min(pixels.shape[:2]) <= _SMALL_SIDE else (93, "420")
    return simplejpeg.encode_jpeg(pixels, quality, colours, "Gray" if colours == "GRAY" else chroma, fastdct=False)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise UnreadableImage(f"{_TOO_LARGE} ({width} x {height})")


def _with_end_marker(encoded: bytes) -> bytes:
    """Some cameras leave a JPEG's last two bytes out. They are added only if no pixel is missing too."""
    if encoded.startswith(_JPEG_START) and encoded.rfind(_JPEG_END) < encoded.rfind(_JPEG_SCAN):
        with suppress(ValueError, KeyError):
            height, width, *_ = simplejpeg.decode_jpeg_header(encoded)
            _check_size(width, height)
            decode_shrunk(encoded + _JPEG_END, "RGB", max(_SHRINKS), strict=True)
            return encoded + _JPEG_END
    return encoded


@contextmanager
def _opened(encoded: bytes) -> Iterator[ImageFile.ImageFile]:
    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        _check_size(*image.size)
        yield image
    except (UnreadableImage, MemoryError):
        raise
    except UnknownRange as error:
        raise UnreadableImage(str(error)) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"is not an image ({', '.join(_FORMATS)})" if encoded else "is empty") from error
    except Exception as error:  # Pillow's decoders raise many kinds for bad bytes
        raise UnreadableImage(f"is a damaged image ({error})") from error


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:  # so also for TIFF, which Pillow turns by itself
        return 1
    try:
        exif = Image.Exif()  # `getexif` would also look in XMP, which the export does not read
        exif.load(image.info["exif"])
        orientation = exif.get(ExifTags.Base.Orientation)
    except Exception:  # broken metadata is no reason to lose the picture
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation > 1:
        with suppress(Exception):  # having turned the picture, it may fail to write odd metadata back
            ImageOps.exif_transpose(image, in_place=True)
    return image


def _is_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Only the decoder's arguments show it, and loading clears them."""
    return image.mode in ("RGB", "RGBA") and any(re.search(";16[BLN]", str(tile.args)) for tile in image.tile[:1])


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _deep_colour(encoded: bytes, high_bytes: Image.Image, white: int | None) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour, which leaves next to nothing of 12 bits."""
    if not white and np.asarray(high_bytes)[..., :3].max() >= 16:
        white = WHOLE_WHITES[-1]
    image = high_bytes
    if white != WHOLE_WHITES[-1]:
        import cv2  # slow to import, and rarely needed

        bgr = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)  # also upright
        if bgr is None:
            raise ValueError("its 16-bit samples cannot be decoded")
        white = white or lowest_white(bgr)
        image = Image.fromarray(to_8_bits(bgr[..., ::-1], white))
        if high_bytes.mode == "RGBA":
            image.putalpha(high_bytes.getchannel("A"))
    image = _grey_or_rgb(image)
    image.info[WHITE] = white
    return image


def _deep_grey(image: Image.Image, white: int | None) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    samples = np.asarray(image)
    if image.format == "PPM" and image.mode != "F":  # states its white, which Pillow has made 65535
        return Image.fromarray(to_8_bits(samples, WHOLE_WHITES[-1]))
    if (lowest := lowest_white(samples)) == UNIT_WHITE:
        return Image.fromarray(to_8_bits(samples, UNIT_WHITE))
    pixels = to_8_bits(samples, white or lowest)
    if "transparency" in image.info:
        pixels[samples == image.info["transparency"]] = 255
    grey = Image.fromarray(pixels)
    grey.info[WHITE] = white or lowest
    return grey


@functools.cache
def _warn_of_guess(white: int) -> None:
    warn(
        f"an image of more than 8 bits has no sample above {white}, and no data set says what white is, so {white} is "
        "taken for white. If that is wrong, convert the image to 8 bits."
    )


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
