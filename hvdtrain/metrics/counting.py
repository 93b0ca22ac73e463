"""Count-based metrics that single-label and multi-label evaluation share."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from hvdtrain.runs.details import CalibrationBin, ClassScores, Confusion

WORST_CLASSES = 10
BINS = 15  # as in Guo et al., "On Calibration of Modern Neural Networks"
_NEARLY_ALL = 0.9
_Z = 1.959964  # the normal quantile of a 95% interval


def mean_loss(losses: np.ndarray) -> float | None:
    return math.fsum(losses) / len(losses) if np.isfinite(losses).all() else None


def interval(score: str, hits: ArrayLike, counts: ArrayLike) -> dict[str, float]:
    """Returns Wilson's 95% interval for a share, or for the mean of several independent shares.

    The shares' distances to their own limits add in quadrature (Zou and Donner 2008)."""
    shares = np.divide(hits, counts)
    pull = _Z**2 / np.asarray(counts)
    centre = (shares + pull / 2) / (1 + pull)
    reach = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4) / (1 + pull)
    below, above = (np.linalg.norm(centre + side * reach - shares) / np.size(shares) for side in (-1, 1))
    mean = float(np.mean(shares))
    return {f"{score}_low": max(0.0, mean - float(below)), f"{score}_high": min(1.0, mean + float(above))}


def is_only_answer(is_given: np.ndarray, is_right: np.ndarray) -> bool:
    """Returns whether the model gives the same prediction for nearly all images.

    A good model also does that if the prediction is nearly always right. So nearly all the images for which the
    prediction is wrong must get it too.
    """
    return not is_right.all() and min(is_given.mean(), is_given[~is_right].mean()) >= _NEARLY_ALL


def class_scores(
    names: Sequence[str], images: np.ndarray, predicted: np.ndarray, correct: np.ndarray
) -> list[ClassScores]:
    """Returns each class's precision, recall and F1. Each array holds one count per class."""
    return [
        ClassScores(name, has, given, hits, _share(hits, given), _share(hits, has), _share(2 * hits, has + given))
        for name, has, given, hits in zip(names, images.tolist(), predicted.tolist(), correct.tolist(), strict=True)
    ]


def confusions(actual: np.ndarray, predicted: np.ndarray) -> list[Confusion]:
    """Returns the non-zero cells of the confusion matrix, largest first.

    A dense matrix for 21,000 classes would have 441 million cells.
    """
    cells, counts = np.unique(np.column_stack([actual, predicted]), axis=0, return_counts=True)
    return [Confusion(*row) for row in np.column_stack([cells, counts])[np.argsort(-counts, kind="stable")].tolist()]


def calibration_sums(confidences: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """Returns an array of shape [3, BINS] with each bin's count, sum of confidences and number of hits.

    Arrays from different ranks can be added together.
    """
    bins = (np.ceil(confidences * BINS).astype(int) - 1).clip(0, BINS - 1)
    sums = [np.bincount(bins, weights, BINS) for weights in (np.ones(len(bins)), confidences, hits)]
    # With no predictions NumPy's sums are integers, and all ranks must use the same dtype.
    return np.stack(sums, dtype=np.float64)


def calibration_bins(sums: np.ndarray) -> list[CalibrationBin]:
    return [
        CalibrationBin(number / BINS, (number + 1) / BINS, int(answers), confidence / answers, hits / answers)
        for number, (answers, confidence, hits) in enumerate(sums.T.tolist())
        if answers
    ]


def calibration_error(bins: Sequence[CalibrationBin]) -> float | None:
    return _share(sum(it.answers * abs(it.confidence - it.accuracy) for it in bins), sum(it.answers for it in bins))


def _share(part: float, whole: int) -> float | None:
    return part / whole if whole else None
