"""Decodes image files into pixels, in the same way for `prepare`, training and prediction.

The format is detected from the file's contents. EXIF orientation is applied, transparent images are composited over
white, CMYK becomes RGB, and colour profiles are ignored. Images with more than 8 bits per sample, called deep images
here, are scaled to 8 bits.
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
MAX_SIDE = 65_500  # the largest side that libjpeg can write
SIGNATURE_BYTES = 16
# The key in `Image.info` for the white level that was used to decode a deep image whose file states no white level.
WHITE = "hvdtrain white"

# Pillow supports many more formats, but some of them start other programs.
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
_SHRINKS = (8, 4, 2)  # the downscaling factors for which libjpeg-turbo has SIMD code
_TOO_LARGE = f"is larger than the limit of {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side"

# Pillow's warnings are silenced: odd metadata is common and harmless, and the pixel limit here is stricter than
# Pillow's.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Pillow refuses a PNG whose colour profile or XMP unpacks to over 1 MiB. This lifts that limit, but keeps Pillow's
# limit on all text chunks together.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


class UnreadableImage(InputError):
    """An image cannot be decoded. The message is only the cause, such as "is not an image"; callers add the path."""


class Header(NamedTuple):
    height: int  # after EXIF orientation is applied
    width: int
    plain: bool  # a complete, upright, grey or colour JPEG, which TensorFlow decodes in the same way as `decode`
    grey: bool
    deep: bool = False  # more than 8 bits per sample


def has_image_signature(start: bytes) -> bool:
    return _SIGNATURE.match(start) is not None


def find_segment(jpeg: bytes, marker: int) -> int | None:
    """Returns the offset of the segment with this marker in a JPEG's header, or None if the header has none.

    If the header turns irregular before the segment is found, returns the offset of the irregularity.
    """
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
    """Returns an upright image of mode L or RGB. A large JPEG may be downscaled, but never below `short_side`.

    `white` is the data set's white level for samples of more than 8 bits. If it is None, the lowest white level that
    fits this image is used.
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
    """Returns the full-size image as a uint8 array of shape height x width x 3."""
    image = decode(encoded, white=white)
    if not white and image.info.get(WHITE) in WHOLE_WHITES[:-1]:
        _warn_of_guess(image.info[WHITE])
    return np.array(image.convert("RGB"))


def decode_shrunk(jpeg: bytes, colours: str, at_most: int, **options: bool) -> tuple[np.ndarray, int]:
    """Decodes a plain JPEG, downscaled by a factor of up to `at_most`, and returns the pixels and the factor.

    The decoder can downscale cheaply while it decodes.
    """
    shrink = next((ratio for ratio in _SHRINKS if ratio <= at_most), 1)
    smallest = {}
    if shrink > 1:
        height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
        smallest = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)}
    return simplejpeg.decode_jpeg(jpeg, colours, **smallest, **options), shrink


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Encodes a baseline JPEG. Small images have no detail to spare, so they get full chroma and a higher quality."""
    colours = {1: "GRAY", 3: "RGB", 4: "RGBX"}[pixels.shape[2]]
    quality, chroma = (97, "444") if min(pixels.shape[:2]) <= _SMALL_SIDE else (93, "420")
    return simplejpeg.encode_jpeg(pixels, quality, colours, "Gray" if colours == "GRAY" else chroma, fastdct=False)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise UnreadableImage(f"{_TOO_LARGE} ({width} x {height})")


def _with_end_marker(encoded: bytes) -> bytes:
    """Returns the file with the JPEG end marker appended, if that marker is missing and all pixels are present.

    Some cameras leave out these last two bytes.
    """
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
    except Exception as error:  # Pillow's decoders raise many kinds of exception for corrupt data
        raise UnreadableImage(f"is a damaged image ({error})") from error


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:  # also true of TIFF files, which Pillow rotates by itself
        return 1
    try:
        exif = Image.Exif()  # `getexif` would also look in XMP, which the exported model does not read
        exif.load(image.info["exif"])
        orientation = exif.get(ExifTags.Base.Orientation)
    except Exception:  # broken metadata is no reason to lose the picture
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation > 1:
        with suppress(Exception):  # Pillow may fail to write odd metadata back after it has rotated the image
            ImageOps.exif_transpose(image, in_place=True)
    return image


def _is_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Returns whether the image has 16-bit colour. Only the decoder's arguments show this, and `load` clears them."""
    return image.mode in ("RGB", "RGBA") and any(re.search(";16[BLN]", str(tile.args)) for tile in image.tile[:1])


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _deep_colour(encoded: bytes, high_bytes: Image.Image, white: int | None) -> Image.Image:
    """Converts a 16-bit colour image to 8 bits, decoding it again with OpenCV if the white level requires that.

    Pillow keeps only the high byte of each sample, which leaves almost nothing of 12-bit data.
    """
    if not white and np.asarray(high_bytes)[..., :3].max() >= 16:
        white = WHOLE_WHITES[-1]
    image = high_bytes
    if white != WHOLE_WHITES[-1]:
        import cv2  # slow to import, and rarely needed

        # OpenCV also applies the EXIF orientation.
        bgr = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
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
    """Scales a grey image of more than 8 bits down to 8 bits. Pillow's own conversion would clip at 255."""
    samples = np.asarray(image)
    if image.format == "PPM" and image.mode != "F":  # the file states its white level, which Pillow scales to 65535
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
