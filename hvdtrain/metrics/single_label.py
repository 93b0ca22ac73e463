"""Metrics for models that assign each image one class."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hvdtrain.metrics import counting
from hvdtrain.runs.details import CalibrationBin, ClassScores, Confusion, Mistake

NO_ANSWER = -1  # the outputs were NaN or infinite


@dataclass(frozen=True)
class SingleLabelScores:
    """Evaluation results, with one array entry for each image in the split's order."""

    labels: np.ndarray
    losses: np.ndarray
    ranks: np.ndarray
    predictions: np.ndarray
    confidences: np.ndarray
    user_metrics: dict[str, float | None] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        top1, top5 = (float(np.mean(self.ranks < k)) for k in (1, 5))
        counts, hits = self._counts_and_hits()
        return {
            "count": len(self.labels),
            "top1": top1,
            "top5": top5,
            "loss": counting.mean_loss(self.losses),
            "balanced_top1": float(np.mean(hits[counts > 0] / counts[counts > 0])),
            **counting.interval("top1", np.sum(self.ranks < 1), len(self.ranks)),
            **counting.interval("top5", np.sum(self.ranks < 5), len(self.ranks)),
            **counting.interval("balanced_top1", hits[counts > 0], counts[counts > 0]),
            **self.user_metrics,
        }

    def worst_classes(self, names: Sequence[str]) -> list[dict[str, Any]]:
        counts, hits = self._counts_and_hits()
        worst = sorted(np.flatnonzero(counts).tolist(), key=lambda label: hits[label] / counts[label])
        return [
            {"name": names[it], "count": int(counts[it]), "top1": float(hits[it] / counts[it])}
            for it in worst[: counting.WORST_CLASSES]
        ]

    def only_answer(self, names: Sequence[str], trained_shares: np.ndarray | None = None) -> dict[str, Any] | None:
        """Describes the class that the model predicts for nearly all images, or returns None if there is none.

        `is_majority` refers to the training set's class shares if they are known.
        """
        answered = self.predictions[self.predictions != NO_ANSWER]
        favourite = int(np.bincount(answered, minlength=1).argmax())
        is_given = self.predictions == favourite
        if not counting.is_only_answer(is_given, self.labels == favourite):
            return None
        sizes = np.bincount(self.labels, minlength=len(names)) if trained_shares is None else trained_shares
        is_majority = sizes[favourite] > np.delete(sizes, favourite).max()
        return {"name": names[favourite], "share": float(is_given.mean()), "is_majority": bool(is_majority)}

    def classes(self, names: Sequence[str]) -> list[ClassScores]:
        counted = self.labels, self.predictions[self.predictions != NO_ANSWER], self.labels[self.ranks < 1]
        return counting.class_scores(names, *(np.bincount(it, minlength=len(names)) for it in counted))

    def confusions(self) -> list[Confusion]:
        answered = self.predictions != NO_ANSWER
        return counting.confusions(self.labels[answered], self.predictions[answered])

    def calibration(self) -> list[CalibrationBin]:
        answered = self.predictions != NO_ANSWER
        return counting.calibration_bins(
            counting.calibration_sums(self.confidences[answered], self.ranks[answered] < 1)
        )

    def mistakes(self, names: Sequence[str]) -> list[Mistake]:
        """Returns the misclassified images. Their `source` is left empty, because only the data set has the names."""
        return [
            Mistake("", it, names[self.labels[it]], "", None)
            if self.predictions[it] == NO_ANSWER
            else Mistake("", it, names[self.labels[it]], names[self.predictions[it]], float(self.confidences[it]))
            for it in np.flatnonzero(self.ranks >= 1).tolist()
        ]

    def _counts_and_hits(self) -> tuple[np.ndarray, np.ndarray]:
        return np.bincount(self.labels), np.bincount(self.labels, self.ranks < 1)
