"""Augmentations and samplers beside timm's and PyTorch's. HVDTRAIN_TORCH_PYTHON names a Python that has both."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage, stats

from hvdtrain.input.augmentation.randaugment import INCREASING
from tests.input.test_effects import PIXELS, augmented, phase
from tests.input.test_order import epochs_of

pytestmark = pytest.mark.long
PICTURE = PIXELS[:48].copy()  # not square, so that swapped axes show


@pytest.fixture(scope="module")
def timm(tmp_path_factory):
    if not (python := os.environ.get("HVDTRAIN_TORCH_PYTHON")):
        pytest.skip("HVDTRAIN_TORCH_PYTHON is not set")
    folder = tmp_path_factory.mktemp("timm")
    np.save(folder / "in.npy", PICTURE)
    subprocess.run([python, Path(__file__).with_name("in_timm.py"), "in.npy", "out.npz"], cwd=folder, check=True)
    with np.load(folder / "out.npz") as found:
        return dict(found)


@pytest.mark.parametrize("name", INCREASING)
def test_each_operation_gives_timms_pixels(timm, name):
    """Where a moved picture meets the fill, we blend the two and Pillow does not."""
    for magnitude in (0, 2, -2, 6, -6, 7, -7, 10, -10):
        theirs = timm[f"operations at {magnitude}"][list(INCREASING).index(name)]
        is_fill = (theirs == (124, 116, 104)).all(axis=2)
        is_seam = ndimage.binary_dilation(is_fill, np.ones((3, 3)), border_value=1) & ~ndimage.binary_erosion(is_fill)
        is_moved = name.startswith(("rotate", "shear", "translate"))
        differences = np.abs(INCREASING[name](PICTURE, magnitude / 10) - theirs.astype(int))
        assert differences[~(is_seam & is_moved)].max() <= (2 if is_moved or name in ("color", "sharpness") else 0)


def measures(images):
    """Of each image. A seam or a rounding moves them by less than half a level."""
    images = np.array(images, np.float32)
    each = (1, 2, 3)
    change = abs(images - PICTURE)
    colour = images.std(axis=3, keepdims=True)
    detail = abs(np.diff(images, axis=2))
    return np.stack([images.mean(each), images.std(each), change.mean(each), colour.mean(each), detail.mean(each)], 1)


def distance(ours, theirs):
    """The mean gap between two samples' distributions, in levels, for the measure where it is widest."""
    return max(map(stats.wasserstein_distance, measures(ours).T, measures(theirs).T))


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("randaugment", {"randaugment": "rand-m7-mstd0.5-inc1"}, {"randaugment": "rand-m5-mstd0.5-inc1"}),
        ("randaugment, bicubic", {"randaugment": "rand-m7-mstd0.5-inc1"}, {"randaugment": "rand-m7-p0.7-inc1"}),
        ("three_augment", {"three_augment": True}, {"three_augment": True, "color_jitter": 0.1}),
        ("three_augment with jitter", {"three_augment": True, "color_jitter": 0.3}, {"color_jitter": 0.3}),
    ],
)
def test_whole_policies_have_timms_statistics(timm, name, right, wrong):
    near, far = (distance(augmented(phase(**keys), PICTURE, 4000), timm[name]) for keys in (right, wrong))
    print(f"{name}: {near:.2f} levels, against {far:.2f} for another policy")
    assert near < 1 < far


def test_erased_boxes_and_their_noise_are_distributed_as_timms(timm):
    def boxes(masks):
        found = [ndimage.find_objects(mask.astype(int))[0] for mask in masks if mask.any()]
        return np.array(
            [[it for side in box for it in (side.start, side.stop, side.stop - side.start)] for box in found]
        )

    ours = np.array(augmented(phase(random_erasing=0.5), np.zeros_like(PICTURE), 4000))
    our_masks = ours.any(axis=3)
    their_masks = ~np.isnan(timm["erasing"][..., 0])
    our_boxes = boxes(our_masks)
    their_boxes = boxes(their_masks)
    assert len(our_boxes) == pytest.approx(len(their_boxes), rel=0.06)
    assert stats.ks_2samp(our_boxes, their_boxes).pvalue.min() > 0.01
    their_pixels = 255 * (timm["erasing"][their_masks] * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406])
    shares = np.linspace(0.01, 0.99, 99)
    expected = np.quantile(their_pixels.clip(0, 255), shares, axis=0)
    np.testing.assert_allclose(np.quantile(ours[our_masks], shares, axis=0), expected, atol=4)


def test_each_slice_gets_the_copies_that_timm_gives_to_that_rank(timm):
    permutation = epochs_of([0] * 1024).ravel()
    (ours,) = epochs_of([0] * 1024, slices=8, batch_size=16, repeats=3)
    np.testing.assert_array_equal(np.hstack(ours), permutation[timm["repeats"]])


def test_balancing_draws_images_as_often_as_pytorchs_weighted_sampler(timm):
    labels = np.repeat(np.arange(4), [700, 250, 40, 10])
    ours = epochs_of(labels, 200, sampling="balanced").ravel()
    theirs = timm["balanced"].ravel()
    assert stats.chisquare(np.bincount(theirs), np.bincount(ours)).pvalue > 0.01
    our_batches, their_batches = ((labels[it].reshape(-1, 20) == 3).sum(axis=1) for it in (ours, theirs))
    assert (our_batches.mean(), our_batches.std()) == pytest.approx(
        (their_batches.mean(), their_batches.std()), rel=0.04
    )
