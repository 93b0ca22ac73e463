"""Counts the images of each class, and notes anything that looks wrong in the counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hvdtrain.datasets.label_sets import Combinations, LabelSets
from hvdtrain.datasets.left_out import LeftOut, left_out_lines
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.source import Source
from hvdtrain.strategy.table import UNLABELLED


@dataclass(frozen=True)
class Census:
    layout: str
    reason: str
    class_names: Sequence[str]
    per_class: dict[str, np.ndarray]  # for each split, the number of images of each class
    notes: list[str]
    counts: dict[str, int]  # the number of images in each split
    label_sets: Combinations | None
    left_out: list[LeftOut] = field(default_factory=list)

    @classmethod
    def of_labels(
        cls,
        layout: str,
        reason: str,
        names: Sequence[str],
        labels: Mapping[str, np.ndarray],
        notes: Sequence[str],
        label_sets: Combinations | None,
    ) -> "Census":
        count = (
            partial(np.bincount, minlength=len(names))
            if label_sets is None
            else LabelSets(label_sets, len(names)).counts
        )
        per_class = {split: count(values) for split, values in labels.items() if split != UNLABELLED}
        remarks = []
        for split, kind in (TRAIN, "training"), (VALIDATION, "validation"):
            if TRAIN in per_class and split in per_class and not per_class[split].all():
                lacking = [names[label] for label in np.flatnonzero(per_class[split] == 0).tolist()]
                remarks.append(f"{len(lacking):,} classes have no {kind} image: {some_of(lacking, 5)}.")
        return cls(
            layout,
            reason,
            names,
            per_class,
            [*notes, *remarks],
            {split: len(values) for split, values in labels.items()},
            label_sets,
        )

    @classmethod
    def of_source(cls, source: Source) -> "Census":
        labels = {split: np.array([sample.label for sample in samples]) for split, samples in source.splits.items()}
        census = cls.of_labels(
            source.layout, source.reason, source.class_names, labels, source.notes, source.label_sets
        )
        return replace(census, left_out=source.left_out)

    def classes_of(self, label: int) -> Sequence[int]:
        return (label,) if self.label_sets is None else self.label_sets[label]

    def imbalance(self, split: str) -> float:
        """Returns the image count of the largest class divided by that of the smallest non-empty class."""
        counts = self.per_class[split]
        return float(counts.max() / counts[counts > 0].min()) if counts.any() else 1

    def lines(self) -> list[str]:
        first = ", ".join(self.class_names[:3]) + (", ..." if len(self.class_names) > 3 else "")
        lines = [f"layout: {self.layout} ({self.reason})", f"classes: {len(self.class_names):,} ({first})"]
        for split, counts in self.per_class.items():
            present = counts[counts > 0].tolist()
            several = "" if self.label_sets is None else f", {counts.sum() / self.counts[split]:.2f} labels an image"
            lines.append(
                f"{split}: {self.counts[split]:,} images of {len(present):,} classes, {min(present, default=0):,} to "
                f"{max(present, default=0):,} a class (imbalance {self.imbalance(split):.1f}){several}"
            )
        if UNLABELLED in self.counts:
            lines.append(f"{UNLABELLED}: {self.counts[UNLABELLED]:,} images")
        return lines + left_out_lines(self.left_out)
