import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from hvdtrain.datasets import images
from hvdtrain.datasets.images import UnreadableImage, decode_rgb, has_image_signature, read_header
from hvdtrain.datasets.prepare.resizing import resize_to_all
from tests.datasets.writers import encode

ORANGE = (200, 120, 40)


def solid(mode, colour):
    return Image.new(mode, (60, 40), colour)


def with_orientation(image, orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(image, kind, exif=exif)


ODD_IMAGES = {
    "cmyk": (encode(solid("CMYK", (55, 135, 215, 0))), ORANGE),
    "grey": (encode(solid("L", 90)), (90, 90, 90)),
    "palette": (encode(solid("RGB", ORANGE).quantize(), "PNG"), ORANGE),
    "transparent palette": (encode(solid("RGB", ORANGE).quantize(), "PNG", transparency=0), (255, 255, 255)),
    "alpha": (encode(solid("RGBA", (0, 0, 200, 128)), "PNG"), (127, 127, 227)),
    "grey alpha": (encode(solid("LA", (0, 0)), "PNG"), (255, 255, 255)),
    "16-bit": (encode(np.full((40, 60), 90 * 257, np.uint16), "PNG"), (90, 90, 90)),
    "1-bit": (encode(solid("1", 1), "PNG"), (255, 255, 255)),
    "progressive": (encode(solid("RGB", ORANGE), progressive=True), ORANGE),
    "rgb jpeg": (encode(solid("RGB", ORANGE), keep_rgb=True), ORANGE),
    "trailing bytes": (encode(solid("RGB", ORANGE)) + b"\0\0", ORANGE),
    "no end marker": (encode(solid("RGB", ORANGE))[:-2], ORANGE),
    "float": (encode(solid("F", 90 / 255), "TIFF"), (90, 90, 90)),
    "broken exif": (encode(solid("RGB", ORANGE), exif=b"Exif\0\0nonsense"), ORANGE),
    **{kind: (encode(solid("RGB", ORANGE), kind), ORANGE) for kind in ("WEBP", "AVIF", "BMP", "GIF", "TIFF")},
}


@pytest.mark.parametrize("name", ODD_IMAGES)
def test_odd_images_keep_their_colour_and_become_baseline_jpegs(name):
    encoded, colour = ODD_IMAGES[name]
    jpegs = [jpeg.content for jpeg in resize_to_all(encoded, [20, 64])]
    for content, shape in zip([encoded, *jpegs], [(40, 60), (20, 30), (40, 60)], strict=True):
        np.testing.assert_allclose(decode_rgb(content), np.full((*shape, 3), colour), atol=4)
    for content in jpegs:
        assert read_header(content).plain
        assert "progressive" not in Image.open(io.BytesIO(content)).info


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(orientation, kind):
    corners = Image.fromarray(np.array([[0, 80], [160, 240]], np.uint8)).resize((48, 32), Image.Resampling.NEAREST)
    encoded = with_orientation(corners, orientation, kind)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))).convert("RGB"))
    assert np.array_equal(decode_rgb(encoded), upright)
    assert read_header(encoded)[:2] == upright.shape[:2]
    np.testing.assert_allclose(decode_rgb(resize_to_all(encoded, [64])[0].content), upright, atol=6)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.lists(st.integers(1, 80), min_size=1, max_size=3), st.booleans())
def test_the_short_side_is_met_and_never_enlarged(height, width, sizes, png):
    encoded = encode(np.full((height, width, 3), ORANGE, np.uint8), "PNG" if png else "JPEG")
    for size, jpeg in zip(sizes, resize_to_all(encoded, sizes), strict=True):
        result = decode_rgb(jpeg.content)
        assert result.shape[:2] == (jpeg.height, jpeg.width)
        assert min(result.shape[:2]) == min(size, height, width)
        assert abs(max(result.shape[:2]) - max(height, width) * min(result.shape[:2]) / min(height, width)) <= 0.5
        assert np.abs(result - np.array(ORANGE)).max() <= 4


@pytest.mark.parametrize("name", ODD_IMAGES)
def test_every_format_is_told_by_its_first_bytes(name):
    assert has_image_signature(ODD_IMAGES[name][0][:16])


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(mode, progressive):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8))
    whole = encode(noise.convert(mode), progressive=progressive)
    for missing in 1, 2:
        assert np.array_equal(decode_rgb(whole[:-missing]), decode_rgb(whole))
    with pytest.raises(UnreadableImage, match="truncated"):
        decode_rgb(whole[:-30])


@pytest.mark.parametrize(
    ("low", "high", "kind"), [(-1000, 3000, "i4"), (0, 2**20, "i4"), (-1, 1, "f4"), (0, 7, "f4"), (0, np.nan, "f4")]
)
def test_samples_with_no_usual_range_are_refused(low, high, kind):
    with pytest.raises(UnreadableImage, match="its black and white are unknown; convert it to 8 bits"):
        decode_rgb(encode(np.array([[low, high]], kind), "TIFF"))


def test_a_white_that_the_file_does_not_state_is_announced_once(capsys):
    images._warn_of_guess.cache_clear()
    assert decode_rgb(b"P5 1 1 65535 " + (4000).to_bytes(2)).max() == 15
    assert decode_rgb(encode(np.array([[40000]], np.uint16), "PNG")).max() == 156
    assert not capsys.readouterr().err
    assert [decode_rgb(encode(np.array([[top]], np.uint16), "PNG")).max() for top in (4000, 800)] == [250, 50]
    assert capsys.readouterr().err.count("4095 is taken for white") == 1


def test_resizing_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (300, 150))
    assert np.abs(decode_rgb(resize_to_all(encode(stripes, "PNG"), [71])[0].content)[:, 2:-2] - 127.5).max() < 6


def test_a_small_enough_jpeg_is_kept_byte_for_byte():
    encoded = encode(solid("RGB", ORANGE))
    assert resize_to_all(encoded, [40])[0].content == encoded


@pytest.mark.parametrize("side", [9000, 60000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    png = bytearray(encode(solid("L", 0), "PNG"))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    jpeg = encode(solid("L", 0)).replace(b"\x08\x00\x28\x00\x3c", struct.pack(">BHH", 8, side, side))
    for encoded in bytes(png), jpeg:
        with pytest.raises(UnreadableImage, match="larger than the limit of 80,000,000 pixels"):
            resize_to_all(encoded, [16])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(list(ODD_IMAGES)), st.integers(0, 10_000), st.integers(0, 255), st.booleans())
def test_damaged_bytes_give_a_sound_jpeg_or_a_clear_refusal(name, place, value, cut):
    encoded = bytearray(ODD_IMAGES[name][0])
    place %= len(encoded)
    encoded[place : len(encoded) if cut else place + 1] = [value]
    try:
        (jpeg,) = resize_to_all(bytes(encoded), [64])
    except UnreadableImage as error:
        assert str(error).startswith(("is ", "has samples "))
    else:
        assert decode_rgb(jpeg.content).shape == (jpeg.height, jpeg.width, 3)


def test_a_png_with_a_large_colour_profile_is_read():
    png = encode(np.full((8, 8, 3), 90, np.uint8), "PNG", icc_profile=bytes(3 * 2**20))
    assert (decode_rgb(png) == 90).all()
