"""Summarises a prepared data set from its index."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hvdtrain.datasets.paths import require_existing
from hvdtrain.datasets.shards.fetching import open_folder
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.errors import InputError


@dataclass(frozen=True)
class Survey:
    sides: dict[str, int]  # for each size folder, the median short side of its images
    images: int
    classes: int
    imbalance: float  # the size of the largest class divided by that of the smallest non-empty class
    validation_images: int
    fingerprint: str
    is_multi_label: bool = False

    @property
    def side(self) -> int:
        return max(self.sides.values())

    def folder_for(self, size: int) -> str:
        """Returns the size folder that is cheapest to decode among those with enough pixels for `size`."""
        return min(self.sides, key=lambda name: (self.sides[name] < min(size, self.side), self.sides[name]))


def survey_data(data_dir: Path, label_base: int | None, on_progress: Callable[[], None] | None = None) -> Survey:
    require_existing(data_dir)
    folders = {".": open_folder(data_dir)}
    if TRAIN not in folders["."].shards:
        inner = sorted(it.name for it in data_dir.iterdir() if it.is_dir() and not it.name.startswith("."))
        folders = {name: folder for name in inner if TRAIN in (folder := open_folder(data_dir / name)).shards}
    if not folders:
        raise InputError(
            f"{data_dir}: has no training shards. If it holds images, run "
            f"`hvdtrain prepare {shlex.quote(str(data_dir))} DATA` first, and give --data_dir DATA."
        )
    splits = {name: open_split(data_dir, name, TRAIN, label_base, on_progress) for name in folders}
    (first_name, first), *others = splits.items()
    for name, split in others:
        if (split.count, split.class_names) != (first.count, first.class_names):
            raise InputError(
                f"{data_dir / name} and {data_dir / first_name} hold different sets. Give one of them as --data_dir."
            )
    counts = np.bincount(first.labels)
    if np.count_nonzero(counts) < 2:
        raise InputError(f"{data_dir}: all of its training images are of one class, so there is nothing to learn.")
    has_validation = all(VALIDATION in folder.shards for folder in folders.values())
    return Survey(
        sides={name: int(np.median(split.sizes.min(axis=1))) for name, split in splits.items()},
        images=first.count,
        classes=len(first.class_names),
        imbalance=float(counts.max() / counts[counts > 0].min()),
        validation_images=open_split(data_dir, first_name, VALIDATION, label_base).count if has_validation else 0,
        fingerprint=" ".join(split.fingerprint[:16] for split in splits.values()),
        is_multi_label=first.is_multi_label,
    )
