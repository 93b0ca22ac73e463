"""A job: a table together with the data that it trains and evaluates on."""

import functools
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.datasets.class_matching import LabelMap, UnmatchedClasses
from hvdtrain.datasets.paths import exists
from hvdtrain.datasets.shards.splits import Split, open_split
from hvdtrain.errors import InputError
from hvdtrain.locations import user_path
from hvdtrain.stores.path import StorePath
from hvdtrain.strategy.plan import Plan, PlannedPhase
from hvdtrain.strategy.table import Synthetic, Table

Source = tuple[str, str]  # folder, prefix


@dataclass(frozen=True)
class Job:
    plan: Plan
    splits: dict[Source, Split]  # empty for a synthetic table
    named_sets: dict[str, tuple[Split, LabelMap]] = field(default_factory=dict)

    @property
    def table(self) -> Table:
        return self.plan.table

    @property
    def class_names(self) -> tuple[str, ...]:
        return next(iter(self.splits.values())).class_names if self.splits else ("0", "1")

    @property
    def is_multi_label(self) -> bool:
        return any(split.is_multi_label for split in self.splits.values())

    @property
    def white(self) -> int | None:
        """The pixel value of white in the images that have more than 8 bits, or None if there are no such images."""
        return next((split.white for split in self.splits.values() if split.white), None)

    @functools.cached_property
    def class_shares(self) -> np.ndarray | None:
        """Each class's share of the first phase's training images, or None if they have no classes to count."""
        split = self.training_split(self.plan.phases[0])
        return split.class_counts() / split.count if split and split.is_labelled else None

    @property
    def metric(self) -> str:
        """The metric that selects the best evaluation and detects a plateau."""
        return self.table.eval.metric or ("map" if self.is_multi_label else "top1")

    def training_split(self, phase: PlannedPhase) -> Split | None:
        return self.splits.get((phase.settings.data_dir, phase.settings.prefix))

    def evaluation_source(self) -> Split | Synthetic:
        return self.table.synthetic or self.splits[self.table.eval.data_dir, self.table.eval.prefix]

    def data_identity(self) -> dict[str, dict[str, Any]]:
        splits = {"/".join(source): split for source, split in self.splits.items()}
        splits |= {f"set {name}": split for name, (split, _) in self.named_sets.items()}
        return {name: {"images": split.count, "fingerprint": split.fingerprint} for name, split in splits.items()}


@contextmanager
def advising_prepare(table: Table, data_dir: Path) -> Iterator[None]:
    """Adds advice to run `prepare` to an error, if `data_dir` has none of the table's size folders.

    Such a folder most likely holds images that have not been prepared.
    """
    try:
        yield
    except InputError as error:
        is_open = not isinstance(data_dir, StorePath) and os.access(data_dir, os.X_OK)
        if not is_open or any(exists(data_dir / name) for name in table.folders()):
            raise
        sizes = f" --sizes {','.join(table.folders())}" if all(map(str.isdecimal, table.folders())) else ""
        command = f"hvdtrain prepare {shlex.quote(str(data_dir))} DATA{sizes}"
        raise InputError(f"{error} If it holds images, run `{command}` first, and give --data_dir DATA.") from error


def open_job(
    table: Table,
    data_dir: Path,
    label_base: int | None = None,
    on_progress: Callable[[], None] | None = None,
    staged_from: Path | None = None,
    stage_dir: Path | None = None,
) -> Job:
    """Opens the data that a table needs, and returns the job.

    If `data_dir` is a staged copy, `staged_from` is the original folder, and named evaluation sets outside the copy are
    located relative to it. `stage_dir` is the local folder for shards from an object store.
    """
    if table.synthetic:
        return _checked_against_its_data(Job(Plan(table, table.synthetic.train), {}))
    splits: dict[Source, Split] = {}
    for source, place in table.sources().items():
        try:
            with advising_prepare(table, data_dir):
                splits[source] = open_split(data_dir, *source, label_base, on_progress, stage_dir)
            splits[source].require_white(next(iter(splits.values())).white)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        first = next(iter(splits))
        if splits[source].class_names != splits[first].class_names:
            raise InputError(
                f"{place}: {data_dir / source[0]} has other classes ({len(splits[source].class_names)}) than "
                f"{data_dir / first[0]} ({len(splits[first].class_names)}). Prepare all sizes from one source."
            )
        if splits[source].is_multi_label != splits[first].is_multi_label:
            raise InputError(
                f"{place}: only one of {data_dir / source[0]} and {data_dir / first[0]} is multi-label. "
                "Prepare all sizes from one source."
            )
    job = Job(Plan(table, [splits[phase.data_dir, phase.prefix].count for phase in table.phases]), splits)
    for name, settings in table.eval.named_sets().items():
        is_own = settings.data_dir in table.folders()
        root = data_dir if is_own else staged_from or data_dir
        folder = str(user_path(settings.data_dir))
        try:
            split = open_split(root, folder, settings.prefix, label_base if is_own else None, on_progress, stage_dir)
            split.require_white(job.white)
            job.named_sets[name] = split, split.matched_to(job.class_names, job.is_multi_label)
        except InputError as error:
            where = f" {root / folder}:" if isinstance(error, UnmatchedClasses) else ""
            raise InputError(f"{table.place('eval', 'sets', name)}: the set {name}:{where} {error}") from error
    return _checked_against_its_data(job)


def _checked_against_its_data(job: Job) -> Job:
    table = job.table
    if table.target_threshold is not None and not job.is_multi_label and table.loss in ("softmax", "focal"):
        raise InputError(
            f"{table.place('target_threshold')}: target_threshold would be ignored: on single-label data, it needs "
            "loss: bce or bce_sum. Remove it."
        )
    if table.eval.enabled and table.eval.knn and job.is_multi_label:
        raise InputError(f"{table.place('eval', 'knn')}: knn needs one label an image. Write `eval: off`.")
    kind, unfit = ("multi-label", "balanced_top1") if job.is_multi_label else ("single-label", "map")
    if job.metric == unfit:
        raise InputError(f"{job.table.place('eval', 'metric')}: {kind} data has no {unfit}. Choose another metric.")
    return job
