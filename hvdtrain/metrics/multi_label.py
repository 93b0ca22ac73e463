"""Metrics for multi-label models. A class is predicted if its probability is over 0.5, so its logit is positive.

No rank ever holds the logits of all images. The ranks exchange the logits of the true labels, and add up counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.metrics import counting
from hvdtrain.runs.details import CalibrationBin, ClassScores, Confusion, Mistake

_WRONG_LABELS_KEPT = 10  # an untrained model predicts half of all classes
_NONE = -1
_LOGITS_AT_ONCE = 2**18  # sorting takes 25 bytes per logit


class Images(NamedTuple):
    """Per-image results, with one row for each image."""

    indices: np.ndarray
    losses: np.ndarray
    ranks: np.ndarray
    wrong_labels: np.ndarray  # the false positives, most confident first, padded with _NONE
    wrong_logits: np.ndarray  # the highest logit among the classes that the image does not have


class Labels(NamedTuple):
    """Per-label results, with one row for each true label of each image."""

    images: np.ndarray
    classes: np.ndarray
    logits: np.ndarray


@dataclass(frozen=True)
class MultiLabelScores:
    images: Images  # in the split's order
    labels: Labels  # sorted by class, and then by logit
    predicted: np.ndarray  # for each class, the number of images that it was predicted for
    average_precisions: np.ndarray  # NaN for a class with no image
    calibration_sums: np.ndarray
    user_metrics: dict[str, float | None] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        ranks = self.images.ranks[np.isin(self.images.indices, self.labels.images)]
        top1, top5 = (_mean(ranks < k) for k in (1, 5))
        yeses_and_labels = int(self.predicted.sum()) + len(self.labels.logits)
        return {
            "count": len(self.images.indices),
            "top1": top1,
            "top5": top5,
            "loss": counting.mean_loss(self.images.losses),
            "map": _mean(self.average_precisions[~np.isnan(self.average_precisions)]),
            "f1": 2 * int(np.sum(self.labels.logits > 0)) / max(yeses_and_labels, 1),
            **(counting.interval("top1", np.sum(ranks < 1), len(ranks)) if len(ranks) else {}),
            **(counting.interval("top5", np.sum(ranks < 5), len(ranks)) if len(ranks) else {}),
            **self.user_metrics,
        }

    def worst_classes(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """Returns the classes with the lowest average precision.

        `top1` is a class's recall, as in single-label data.
        """
        scored = [it for it in self.classes(names) if it.images]
        return [
            {"name": it.name, "count": it.images, "top1": it.recall, "average_precision": it.average_precision}
            for it in sorted(scored, key=lambda it: it.average_precision or 0)[: counting.WORST_CLASSES]
        ]

    def only_answer(self, names: Sequence[str], trained_shares: np.ndarray | None = None) -> dict[str, Any] | None:
        """Describes the set of labels that the model predicts for nearly all images, or returns None if there is none.

        That set may be empty. `is_majority` says whether it consists of exactly the labels that over half of the images
        have.
        """
        count = len(self.images.indices)
        labels = self.labels
        wrong = self.images.wrong_labels
        favourite = 2 * self.predicted > count

        def have_just_those(images: np.ndarray, classes: np.ndarray) -> np.ndarray:
            return np.bincount(images, np.where(favourite[classes], 1, -1), count) == favourite.sum()

        places = np.searchsorted(self.images.indices, labels.images)
        is_yes = labels.logits > 0
        is_given = have_just_those(
            np.append(places[is_yes], np.nonzero(wrong != _NONE)[0]),
            np.append(labels.classes[is_yes], wrong[wrong != _NONE]),
        )
        is_given &= np.isfinite(self.images.losses)
        if not counting.is_only_answer(is_given, have_just_those(places, labels.classes)):
            return None
        shares = np.bincount(labels.classes, minlength=len(names)) / count if trained_shares is None else trained_shares
        return {
            "name": "; ".join(names[label] for label in np.flatnonzero(favourite).tolist()) or "no label",
            "share": float(is_given.mean()),
            "is_majority": np.array_equal(favourite, shares > 0.5),
        }

    def classes(self, names: Sequence[str]) -> list[ClassScores]:
        counted = self.labels.classes, self.labels.classes[self.labels.logits > 0]
        images, correct = (np.bincount(it, minlength=len(names)) for it in counted)
        plain = counting.class_scores(names, images, self.predicted, correct)
        return [
            it._replace(average_precision=precision if it.images else None)
            for it, precision in zip(plain, self.average_precisions.tolist(), strict=True)
        ]

    def confusions(self) -> list[Confusion]:
        """Returns the confusions. A missed label counts as confused with the image's top false positive, if any."""
        instead = self.images.wrong_labels[np.searchsorted(self.images.indices, self.labels.images), 0]
        answers = np.where(self.labels.logits > 0, self.labels.classes, instead)
        return counting.confusions(self.labels.classes[answers != _NONE], answers[answers != _NONE])

    def calibration(self) -> list[CalibrationBin]:
        return counting.calibration_bins(self.calibration_sums)

    def mistakes(self, names: Sequence[str]) -> list[Mistake]:
        """Returns the images with an extra or missing label, each with the model's confidence in its worst error."""
        by_image = _taken(self.labels, np.argsort(self.labels.images, kind="stable"))
        ends = np.searchsorted(by_image.images, self.images.indices, "right")[:-1]
        own = zip(np.split(by_image.classes, ends), np.split(by_image.logits, ends), strict=True)
        found = []
        for (index, loss, _, wrong, wrong_logit), (right, logits) in zip(
            zip(*self.images, strict=True), own, strict=True
        ):
            if wrong_logit > 0 or (logits <= 0).any():
                given = np.sort(np.concatenate([right[logits > 0], wrong[wrong != _NONE]]))
                actual, predicted = ("; ".join(names[label] for label in it) for it in (right, given))
                sureness = float(_sigmoid(np.max(-logits, initial=wrong_logit))) if np.isfinite(loss) else None
                found.append(Mistake("", int(index), actual, predicted, sureness))
        return found


def score_multi_label(
    indices: np.ndarray,
    targets: np.ndarray,
    losses: np.ndarray,
    ranks: np.ndarray,
    logits: np.ndarray,
    allgather: Callable[[Any], list[Any]],
    total: Callable[[np.ndarray], np.ndarray],
) -> MultiLabelScores:
    """Computes the multi-label metrics over all ranks.

    Every rank must call this with its own images, even if it has none. To avoid a full copy, NaN in `logits` is
    replaced by minus infinity in place.
    """
    wrong_answers = []
    yeses = np.zeros(logits.shape[1], int)
    blocks = logits.size // _LOGITS_AT_ONCE + 1
    for block, is_right in zip(np.array_split(logits, blocks), np.array_split(targets, blocks), strict=True):
        block[np.isnan(block)] = -np.inf
        wrong_answers.append(_wrong_answers(np.where(is_right, -np.inf, block)))
        yeses += (block > 0).sum(axis=0)
    rows, classes = np.nonzero(targets)
    own_images = Images(indices, losses, ranks, *map(np.concatenate, zip(*wrong_answers, strict=True)))
    shares = allgather((own_images, Labels(indices[rows], classes.astype(np.int32), logits[rows, classes])))
    images = Images(*map(np.concatenate, zip(*(share for share, _ in shares), strict=True)))
    labels = Labels(*map(np.concatenate, zip(*(share for _, share in shares), strict=True)))
    images = _taken(images, np.argsort(images.indices))
    labels = _taken(labels, np.lexsort((labels.logits, labels.classes)))

    ends = np.searchsorted(labels.classes, np.arange(1, logits.shape[1]))
    thresholds = np.split(labels.logits, ends)
    own_counts = [_at_least(np.sort(column), it) for column, it in zip(logits.T, thresholds, strict=True)]
    retrieved = np.split(total(np.concatenate(own_counts)), ends)
    # Average precision is the mean of the precision at each true label's logit. That equals scikit-learn's sum over
    # steps, including for ties.
    precisions = [
        np.mean(_at_least(it, it) / counts) if len(it) else np.nan
        for it, counts in zip(thresholds, retrieved, strict=True)
    ]
    sums = sum(counting.calibration_sums(_sigmoid(it), hits) for it, hits in zip(logits.T, targets.T, strict=True))
    return MultiLabelScores(images, labels, total(yeses), np.array(precisions), total(np.array(sums)))


def _wrong_answers(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    surest = np.argsort(-logits, axis=1, kind="stable")[:, :_WRONG_LABELS_KEPT]
    is_yes = np.take_along_axis(logits, surest, axis=1) > 0
    return np.where(is_yes, surest, _NONE).astype(np.int32), logits.max(axis=1)


def _at_least(ascending: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(ascending) - np.searchsorted(ascending, thresholds)


def _taken(table: Any, rows: np.ndarray) -> Any:
    return type(table)(*(column[rows] for column in table))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(np.float64(logits) / 2)) / 2


def _mean(values: np.ndarray) -> float:
    return float(np.mean(values)) if len(values) else 0.0
