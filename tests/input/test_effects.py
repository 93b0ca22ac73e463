"""Each effect against its formula, written out in NumPy and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from scipy import ndimage, stats

from hvdtrain import InputError
from hvdtrain.input.augmentation.effects import apply_effects, effect_draws
from hvdtrain.input.augmentation.randaugment import INCREASING, ORIGINAL, drawn_operations
from hvdtrain.input.randomness import key, uniforms
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.table import Phase, RandAugment

_noise = np.random.default_rng(0).normal(size=(64, 64, 3))
PIXELS = (120 + 350 * ndimage.gaussian_filter(_noise, (3, 3, 0))).clip(20, 220).astype(np.uint8)
INSIDE = np.s_[20:44, 20:44]


def grey(x):
    return (x @ [0.299, 0.587, 0.114])[..., None]


def blend(base, x, factor):
    return (base + factor * (x - base)).clip(0, 255)


def resampled(x, matrix=((1, 0), (0, 1)), shift=(0, 0)):
    """`matrix` and `shift` are in (row, column), from the centre."""
    offset = 31.5 - np.array(matrix) @ [31.5, 31.5] + shift
    return np.dstack([ndimage.affine_transform(x[..., c], matrix, offset, order=1, cval=128) for c in range(3)])


def equalised(x):
    """A level for every `step` darker pixels, with the whole-number step of AutoAugment's code."""
    channels = [x[..., c] for c in range(3)]
    return np.dstack([(c[..., None] > c.ravel()).sum(-1) / ((c < c.max()).sum() // 255) for c in channels]).clip(0, 255)


SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]])[..., None] / 13
COS = np.cos(np.radians(9))
SIN = np.sin(np.radians(9))
AT_MAGNITUDE_9 = {
    "identity": lambda x: x,
    "autocontrast": lambda x: (x - x.min((0, 1))) * 255 / np.ptp(x, axis=(0, 1)),
    "equalize": equalised,
    "rotate": lambda x: resampled(x, [[COS, SIN], [-SIN, COS]]),
    "solarize": lambda x: np.where(x >= 179, 255 - x, x),
    "posterize": lambda x: x // 2 * 2,
    "color": lambda x: blend(grey(x), x, 1.27),
    "contrast": lambda x: blend(grey(x).mean(), x, 1.27),
    "brightness": lambda x: blend(0, x, 1.27),
    "sharpness": lambda x: blend(ndimage.convolve(x, SMOOTH), x, 1.27),
    "shear_x": lambda x: resampled(x, [[1, 0], [0.09, 1]]),
    "shear_y": lambda x: resampled(x, [[1, 0.09], [0, 1]]),
    "translate_x": lambda x: resampled(x, shift=(0, 9)),
    "translate_y": lambda x: resampled(x, shift=(9, 0)),
}


def phase(**changes):
    return Phase(**{"epoch": (0, 1), "lr": 1, "batch_size": 1, "image_size": 64} | changes)


@pytest.mark.parametrize("name", ORIGINAL)
def test_randaugment_operations(name):
    result = ORIGINAL[name](PIXELS, 9 / 30)
    expected = AT_MAGNITUDE_9[name](PIXELS.astype(float))
    np.testing.assert_allclose(result[INSIDE], expected[INSIDE], atol=0 if name == "posterize" else 2)


IN_PILLOW = {
    "autocontrast": (0, lambda image, _: ImageOps.autocontrast(image)),
    "equalize": (0, lambda image, _: ImageOps.equalize(image)),
    "solarize": (0, lambda image, strength: ImageOps.solarize(image, round(256 * (1 - abs(strength))))),
    "posterize": (0, lambda image, strength: ImageOps.posterize(image, 8 - round(4 * abs(strength)))),
    "brightness": (0, lambda image, strength: ImageEnhance.Brightness(image).enhance(1 + 0.9 * strength)),
    "contrast": (1, lambda image, strength: ImageEnhance.Contrast(image).enhance(1 + 0.9 * strength)),
    "color": (2, lambda image, strength: ImageEnhance.Color(image).enhance(1 + 0.9 * strength)),
    "sharpness": (2, lambda image, strength: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * strength)),
}


@pytest.mark.parametrize("name", IN_PILLOW)
@given(st.integers(1, 64), st.integers(1, 64), st.sampled_from([1, 3, 256]), st.floats(-1, 1))
def test_colours_are_pillows_on_flat_and_tiny_pictures_too(name, height, width, levels, strength):
    pixels = np.random.default_rng(height).integers(0, levels, (height, width, 3), np.uint8)
    tolerance, in_pillow = IN_PILLOW[name]
    expected = np.asarray(in_pillow(Image.fromarray(pixels), strength), int)
    np.testing.assert_allclose(ORIGINAL[name](pixels, strength), expected, atol=tolerance)


def test_randaugment_applies_the_drawn_operations_in_turn():
    names = list(ORIGINAL)
    settings = phase(randaugment={"layers": 2, "magnitude": 9})
    picks = [(names.index(name) + 0.5) / len(names) for name in ("brightness", "translate_x")]
    draws = np.array([0.5] * 6 + [picks[0], 0.9, picks[1], 0.1] + [0.99] * 4)
    assert len(draws) == effect_draws(settings)
    expected = resampled(PIXELS * 0.73, shift=(0, 9))
    np.testing.assert_allclose(apply_effects(settings, PIXELS, draws)[INSIDE], expected[INSIDE], atol=2)


def test_colour_jitter():
    x = blend(0, PIXELS.astype(float), 1.2)
    x = blend(grey(x).mean(), x, 0.8)
    result = apply_effects(phase(color_jitter=0.4), PIXELS, np.array([0, 0, 0, 0.75, 0.25, 1]))
    np.testing.assert_allclose(result, blend(grey(x), x, 1.4), atol=3.5)


def test_shear_and_zoom():
    result = apply_effects(phase(shear=10, zoom=0.2), PIXELS, np.array([1, 1, 0, 0, 0, 0]))
    expected = resampled(PIXELS.astype(float), [[0.8, 0], [np.tan(np.radians(10)), 1.2]])
    np.testing.assert_allclose(result[INSIDE], expected[INSIDE], atol=2)


INCREASING_AT_MAGNITUDE_3 = {name: AT_MAGNITUDE_9[name] for name in INCREASING if name in ORIGINAL} | {
    "invert": lambda x: 255 - x,
    "posterize": lambda x: x // 32 * 32,
    "solarize": lambda x: np.where(x >= 180, 255 - x, x),
    "solarize_add": lambda x: np.where(x < 128, x + 33, x),
    "shear_x": lambda x: resampled(x, [[1, 0], [0.09, 1]], (0, 0.09 * 32)),
    "shear_y": lambda x: resampled(x, [[1, 0.09], [0, 1]], (0.09 * 32, 0)),
    "translate_x": lambda x: resampled(x, shift=(0, 0.135 * 64)),
    "translate_y": lambda x: resampled(x, shift=(0.135 * 64, 0)),
}


@pytest.mark.parametrize("name", INCREASING)
def test_increasing_operations(name):
    expected = INCREASING_AT_MAGNITUDE_3[name](PIXELS.astype(float))
    np.testing.assert_allclose(INCREASING[name](PIXELS, 0.3)[INSIDE], expected[INSIDE], atol=2)


def test_magnitudes_are_normal_and_clipped_and_half_of_the_layers_apply():
    settings = RandAugment.model_validate("rand-m9-mstd0.5-inc1")
    drawn = [it for row in uniforms(key(0), np.arange(4000), 8).tolist() for it in drawn_operations(settings, row)]
    strengths = np.array([strength for _, strength in drawn])
    assert (len(drawn) / 8000, np.mean(strengths < 0)) == pytest.approx((0.5, 0.5), abs=0.02)
    assert {operation for operation, _ in drawn} == set(INCREASING.values())
    assert np.mean(abs(strengths) == 1) == pytest.approx(stats.norm.sf(2), abs=0.008)
    assert stats.kstest(abs(strengths[abs(strengths) < 1]), stats.truncnorm(-18, 2, 0.9, 0.05).cdf).pvalue > 0.01


def randaugment_of(value):
    phases = [{"epoch": (0, 1), "lr": 1, "batch_size": 1, "image_size": 8, "randaugment": value}]
    return stored_table({"phases": phases}).phases[0].randaugment


def test_timms_text_is_read_with_timms_defaults():
    keys = {"increasing": True, "layers": 3, "magnitude": 7, "magnitude_std": 0.5, "probability": 0.8}
    assert randaugment_of(" Rand-n3-m7-mstd0.5-inc1-p.8") == randaugment_of(keys)
    assert randaugment_of("rand-inc1") == randaugment_of({"increasing": True, "magnitude": 10, "probability": 0.5})
    assert randaugment_of({}).probability == 1


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *((text, "needs inc1") for text in ("rand-m9-mstd0.5", "rand-inc0", "rand-m9-m8-inc1", "rand-mmax30-inc1")),
        ("rand-m11-inc1", "end at 10"),
        ({"increasing": True, "magnitude": 15}, "end at 10"),
        ("rand-mstd101-inc1", "magnitude_std is '101'"),
        ("rand-m1.2.3-inc1", "magnitude is '1.2.3'"),
        ({"increasing": "very"}, "increasing is 'very'"),
    ],
)
def test_a_randaugment_that_is_not_ours_is_refused(value, cause):
    with pytest.raises(InputError, match=f"phase 1: randaugment.*{cause}"):
        randaugment_of(value)


@given(st.floats(0, 1, exclude_max=True), st.floats(0, 1))
def test_three_augment_is_pillows_grey_solarised_or_blurred(choice, blurring):
    picture = Image.fromarray(PIXELS)
    blurred = picture.filter(ImageFilter.GaussianBlur(0.1 + 1.9 * blurring))
    expected = [picture.convert("L").convert("RGB"), ImageOps.solarize(picture), blurred][int(3 * choice)]
    result = apply_effects(phase(three_augment=True), PIXELS, np.array([0.5] * 6 + [choice, blurring]))
    np.testing.assert_allclose(result[3:-3, 3:-3], np.asarray(expected, int)[3:-3, 3:-3], atol=3)  # it rounds 6 times


def augmented(settings, image, count):
    return [apply_effects(settings, image, row) for row in uniforms(key(0), np.arange(count), effect_draws(settings))]


def test_erasing_fills_one_box_with_normal_noise():
    blank = np.zeros((60, 80, 3), np.uint8)
    images = [image for image in augmented(phase(random_erasing=0.25), blank, 2000) if image.any()]
    assert len(images) / 2000 == pytest.approx(0.25, abs=0.03) and not blank.any()
    boxes = [image[ndimage.find_objects(image.any(axis=2).astype(int))[0]] for image in images]
    heights, widths = np.array([box.shape[:2] for box in boxes]).T
    assert np.quantile(heights * widths / 4800, [0, 1]) == pytest.approx([0.02, 1 / 3], abs=0.007)
    assert np.quantile(heights / widths, [0, 0.5, 1]) == pytest.approx([0.3, 1, 1 / 0.3], rel=0.15)
    noise = (np.concatenate([box.reshape(-1, 3) for box in boxes]) / 255 - [0.485, 0.456, 0.406]) / [
        0.229,
        0.224,
        0.225,
    ]
    np.testing.assert_allclose(
        np.quantile(noise, stats.norm.cdf([-1.5, 0, 1]), axis=0).T, [[-1.5, 0, 1]] * 3, atol=0.04
    )
    assert abs(np.corrcoef(noise[:-1, 0], [noise[1:, 0], noise[:-1, 1]])[0, 1:]).max() < 0.01
    assert len({box[0, :2].tobytes() for box in boxes}) == len(boxes)


@given(st.integers(1, 9), st.integers(1, 9))
def test_every_effect_takes_the_tiniest_pictures(height, width):
    settings = phase(random_erasing=1, three_augment=True, randaugment="rand-n4-mstd5-inc1")
    for image in augmented(settings, PIXELS[:height, :width].copy(), 10):
        assert (image.shape, image.dtype) == ((height, width, 3), np.uint8)
