import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hvdtrain.input.augmentation import crops
from hvdtrain.input.augmentation.mixing import Mix, draw_mix
from hvdtrain.input.randomness import key, shuffled, uniforms
from hvdtrain.strategy.loading import load_table
from hvdtrain.strategy.table import Phase


def phase(**changes):
    return Phase(**{"epoch": (0, 1), "lr": 1, "batch_size": 1, "image_size": 32} | changes)


def test_the_order_is_pinned():
    """These numbers are sample order version 1. If they change, no stored run resumes on the samples it expects."""
    assert key(0) == 0xE220A8397B1DCDAF  # the first output of the reference SplitMix64
    assert shuffled(0, 0, np.arange(6), 1_281_167).tolist() == [792874, 780064, 865360, 399421, 334123, 1264651]
    assert shuffled(7, 39, np.arange(10), 10).tolist() == [7, 4, 6, 1, 5, 3, 9, 8, 2, 0]
    assert uniforms(key(1, 2), np.array([5]), 2).tolist() == [[0.9763574764312387, 0.6506340226262358]]


@given(st.integers(0, 2**63 - 1), st.integers(0, 1000), st.integers(1, 3000))
def test_an_epoch_is_a_permutation(seed, epoch, total):
    order = shuffled(seed, epoch, np.arange(total), total)
    assert sorted(order) == list(range(total))
    assert shuffled(seed, epoch, np.arange(total)[::7], total).tolist() == order[::7].tolist()


def test_a_batch_is_drawn_from_the_whole_set():
    total = 1_281_167
    first, second = (shuffled(0, epoch, np.arange(5920), total) for epoch in (0, 1))
    assert stats.kstest(first / total, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(first[:-1], first[1:])[0, 1]) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


@pytest.mark.parametrize("canvas", ["image", "square"])
@given(st.integers(1, 600), st.integers(1, 600), st.floats(0.01, 1), st.integers(1, 300), st.integers(1, 300))
def test_windows_lie_inside_the_image(canvas, height, width, area, out_height, out_width):
    sizes = np.tile([height, width], (50, 1))
    settings = phase(crop_area=area, crop_canvas=canvas, image_size=(out_height, out_width))
    windows = crops.random_windows(sizes, settings, uniforms(key(height), np.arange(50), crops.CROP_DRAWS))
    assert (windows[:, :2] >= 0).all() and (windows[:, 2:] >= 1).all()
    assert (windows[:, :2] + windows[:, 2:] <= sizes).all()


def test_crops_follow_the_stated_area_and_aspect():
    draws = uniforms(key(0), np.arange(4000), crops.CROP_DRAWS)
    settings = phase(crop_area=(0.1, 0.6))
    windows = crops.random_windows(np.tile([1000, 1000], (4000, 1)), settings, draws)
    assert stats.kstest(windows[:, 2] * windows[:, 3] / 1e6, "uniform", (0.1, 0.5)).pvalue > 0.01
    assert stats.kstest(np.log(windows[:, 3] / windows[:, 2]) / np.log(4 / 3), "uniform", (-1, 2)).pvalue > 0.01
    assert crops.random_flips(settings, draws[:, -1], draws[:, 0]).mean() == pytest.approx(0.5, abs=0.03)
    assert crops.random_windows(np.array([[160, 284]]), phase(crop_area=1), draws[:1]).tolist() == [[0, 0, 160, 284]]
    assert not crops.random_flips(phase(flip=False), draws[:, -1], draws[:, 0]).any()


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_mixup_draws_from_a_beta_distribution(alpha):
    shares = [draw_mix(phase(mixup=alpha), key(step)).mixup_lambda for step in range(1000)]
    assert stats.kstest(shares, "beta", (alpha, alpha)).pvalue > 0.01


def test_cutmix_weighs_labels_by_the_area_of_the_box():
    assert draw_mix(phase(), key(0)) == Mix()
    for step in range(50):
        mix = draw_mix(phase(cutmix=1, image_size=(20, 30)), key(step))
        assert 0 <= mix.top <= mix.bottom <= 20 and 0 <= mix.left <= mix.right <= 30
        assert mix.mixup_lambda == pytest.approx(1 - (mix.bottom - mix.top) * (mix.right - mix.left) / 600)


def test_the_square_canvas_draws_as_the_aws_script_does():
    import tensorflow as tf

    def box(number):
        whole = tf.constant([[[0.0, 0, 1, 1]]])
        settings = {"min_object_covered": 0.1, "aspect_ratio_range": [3 / 4, 4 / 3], "area_range": [0.08, 1]}
        return tf.image.stateless_sample_distorted_bounding_box([2800, 2800, 3], whole, [number, 0], **settings)[2][
            0, 0
        ]

    top, left, bottom, right = np.array([box(number) for number in range(2000)]).T
    theirs = np.stack([top, left, bottom - top, right - left], axis=1) * [3000, 4000, 3000, 4000]
    draws = uniforms(key(0), np.arange(20_000), crops.CROP_DRAWS)
    for name in ("imagenet-104min", "imagenet-37ep"):
        for settings in load_table(name).phases:
            ours = crops.random_windows(np.tile([3000, 4000], (20_000, 1)), settings, draws)
            assert stats.ks_2samp(ours, theirs).pvalue.min() > 0.01
            assert np.median(ours[:, 3] / ours[:, 2]) == pytest.approx(1.39, abs=0.01)
