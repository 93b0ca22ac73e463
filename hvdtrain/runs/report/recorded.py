"""A run as recorded in its folder, together with its plan."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.runs.charts import Span, size_label, steps_to_draw
from hvdtrain.runs.checkpoint import STATE
from hvdtrain.runs.details import Details, read_details
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.logs import Record
from hvdtrain.runs.status import run_status
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.plan import Plan
from hvdtrain.strategy.table import Table

AXES = {"time": "seconds", "epoch": "epoch"}  # maps each axis to the record field that holds its value


@dataclass(frozen=True)
class RecordedRun:
    name: str
    summary: dict[str, Any]
    records: list[Record]
    table: Table | None = None
    plan: Plan | None = None
    details: Details | None = None

    @classmethod
    def read(cls, path: Path) -> "RecordedRun":
        folder = RunFolder(path)
        summary = run_status(path)
        table = None
        plan = None
        # The report can still be built from the logs alone.
        with suppress(OSError, ValueError, LookupError, InputError):
            table = stored_table(json.loads(folder.table.read_bytes()))
            plan = Plan(table, summary.get("train_images") or _train_images_of_older_run(folder, table))
        # A run that failed before its first step has no metrics, and still belongs in a comparison.
        records = folder.read_metrics(with_samples=False) if folder.metrics.exists() else []
        return cls(str(path), summary, records, table, plan, read_details(folder.details))

    def of_kind(self, kind: str) -> list[Record]:
        return [record for record in self.records if record["kind"] == kind]

    @property
    def seconds(self) -> float:
        return self._timings[-1][1] if self._timings else 0

    def end(self, axis: str) -> float:
        if axis == "time":
            return self.seconds
        logged = max((record["epoch"] for record in self.records), default=0)
        return max(logged, self.plan.epochs_after(self._steps_done)) if self.plan else logged

    def phases(self, axis: str) -> list[Span]:
        """Returns the span of each phase, up to the step that the run has reached."""
        spans = []
        for phase in self.plan.phases if self.plan else ():
            if phase.start_step < self._steps_done:
                start, end = self._places([phase.start_step, min(phase.end_step, self._steps_done)], axis)
                spans.append(Span(start, end, size_label(phase.settings.image_size)))
        return spans

    def rates(self, axis: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the learning rate curve as x and y arrays.

        The values come from the plan, because the log holds few steps. The log is used if there is no plan, and for
        steps before a diverged run was resumed with different learning rates.
        """
        logged = self.of_kind("train")
        plan = self.plan
        while logged and plan and self._is_as_planned(logged[-1]):
            logged.pop()
        x = [record[AXES[axis]] for record in logged]
        y = [record["lr"] for record in logged]
        if plan:
            steps = [it for it in steps_to_draw(plan, self._steps_done) if not logged or it > logged[-1]["step"]]
            x = [*x, *self._places(steps, axis)]
            y = [*y, *(plan.at(step).lr for step in steps)]
        return np.array(x, float), np.array(y, float)

    def _is_as_planned(self, record: Record) -> bool:
        assert self.plan
        return record["step"] < self.plan.total_steps and math.isclose(record["lr"], self.plan.at(record["step"]).lr)

    @cached_property
    def _timings(self) -> list[tuple[int, float]]:
        """Pairs of (steps completed, seconds). A step's record is written after the step, so it counts that step."""
        known = [(record["step"] + (record["kind"] == "train"), record["seconds"]) for record in self.records]
        step = self.summary.get("checkpoint_step") or 0
        seconds = (self.summary.get("clock") or {}).get("total", 0)
        return [*known, (step, seconds)] if known and step > known[-1][0] and seconds > known[-1][1] else known

    @property
    def _steps_done(self) -> int:
        return min(self._timings[-1][0], self.plan.total_steps) if self._timings and self.plan else 0

    def _places(self, steps_done: list[int], axis: str) -> list[float]:
        """Returns the position of each step count on `axis`.

        Between two known times, a step's duration is assumed to be proportional to its number of pixels.
        """
        assert self.plan
        if axis == "epoch" or not steps_done:
            return [self.plan.epochs_after(steps) for steps in steps_done]
        phases = self.plan.phases
        costs = [(it.end_step - it.start_step) * it.global_batch * math.prod(it.settings.image_size) for it in phases]
        borders = [0, *(phase.end_step for phase in phases)]
        work = np.cumsum([0.0, *costs])
        known_steps, known_seconds = zip(*self._timings, strict=True)
        wanted = np.interp(steps_done, borders, work)
        known = np.interp(known_steps, borders, work)
        return np.interp(wanted, known, known_seconds).tolist()


def _train_images_of_older_run(folder: RunFolder, table: Table) -> int | list[int]:
    if table.synthetic:
        return table.synthetic.train
    data = json.loads((folder.checkpoints.listing()[-1][1] / STATE).read_bytes())["data"]
    return [data[f"{phase.data_dir}/{phase.prefix}"]["images"] for phase in table.phases]
