import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hvdtrain.metrics.multi_label import score_multi_label

NAMES = ("cat", "dog", "absent")


def scores_of(targets, logits):
    zeros = np.zeros(len(targets))
    indices = np.arange(len(targets))
    arrays = (np.array(targets), zeros, zeros, np.array(logits, np.float32))
    return score_multi_label(indices, *arrays, lambda own: [own], lambda own: own)


def average_precision(truth, scores):
    """As scikit-learn defines it: over the distinct thresholds, the gain in recall times the precision."""
    total = 0
    recall = 0
    for threshold in sorted(set(scores), reverse=True):
        retrieved = truth[scores >= threshold]
        total += (retrieved.sum() / truth.sum() - recall) * retrieved.mean()
        recall = retrieved.sum() / truth.sum()
    return total


@given(arrays(bool, (9, 3)), arrays(np.int8, (9, 3), elements=st.integers(-3, 3)))
def test_map_is_the_mean_over_the_classes_that_have_images_with_ties_too(targets, logits):
    expected = [average_precision(*column) for column in zip(targets.T, logits.T, strict=True) if column[0].any()]
    assert scores_of(targets, logits).summary()["map"] == pytest.approx(np.mean(expected or 0))


def test_the_figures_of_a_worked_example():
    targets = [[1, 1, 0], [1, 0, 0], [0, 0, 0], [0, 1, 0]]
    scores = scores_of(targets, [[2, 1, -1], [-1, 3, 1], [-0.5, -1, -1], [-2, -4, -1]])
    summary = scores.summary()
    assert (summary["map"], summary["f1"]) == pytest.approx((((1 + 2 / 3) / 2 + (1 / 2 + 2 / 4) / 2) / 2, 0.5))
    assert [(it.images, it.predicted, it.correct) for it in scores.classes(NAMES)] == [(2, 1, 1), (2, 2, 1), (0, 1, 0)]
    assert scores.confusions() == [(0, 0, 1), (0, 1, 1), (1, 1, 1)]
    assert [it[1:5] for it in scores.mistakes(NAMES)] == [
        (1, "cat", "dog; absent", pytest.approx(1 / (1 + np.exp(-3)))),
        (3, "dog", "", pytest.approx(1 / (1 + np.exp(-4)))),
    ]
    assert sum(it.answers for it in scores.calibration()) == 12
    assert [it["name"] for it in scores.worst_classes(NAMES)] == ["dog", "cat"]


COMMON_CAT = [[1, 0, 0]] * 40 + [[1, 1, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("targets", "answers", "expected"),
    [
        (COMMON_CAT, [[1, 0, 0]] * 42, {"name": "cat", "share": 1, "is_majority": True}),
        (COMMON_CAT, [[0, 0, 0]] * 2 + [[1, 1, 0]] * 40, {"name": "cat; dog", "share": 40 / 42, "is_majority": False}),
        (np.eye(3), np.zeros((3, 3)), {"name": "no label", "share": 1, "is_majority": True}),
        (COMMON_CAT, COMMON_CAT, None),  # nearly always one answer, and rightly
        (np.eye(3), np.eye(3)[::-1], None),
    ],
)
def test_a_model_that_gives_all_images_the_same_labels_is_told_from_a_good_one(targets, answers, expected):
    assert scores_of(targets, np.array(answers) - 0.5).only_answer(NAMES) == expected


def test_scoring_needs_no_copy_of_the_logits():
    images = 8000
    classes = 1000
    random = np.random.default_rng(0)
    targets = np.eye(classes, dtype=bool)[random.integers(classes, size=images)]
    logits = random.standard_normal((images, classes), np.float32)
    logits[-1] = np.nan
    surest_wrong = np.where(targets, -np.inf, logits)[:-1].argmax(axis=1)
    zeros = np.zeros(images)
    tracemalloc.start()
    scores = score_multi_label(np.arange(images), targets, zeros, zeros, logits, lambda own: [own], lambda own: own)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < logits.size
    assert scores.images.wrong_labels[:, 0].tolist() == [*surest_wrong, -1]
    assert scores.predicted.sum() == (logits > 0).sum()
