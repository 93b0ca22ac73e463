"""Sends a run to Weights & Biases. Once connected, the W&B client buffers and retries failed uploads itself."""

import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import wandb

from hvdtrain.errors import EXIT_DONE, EXIT_FAILED
from hvdtrain.terminal import warn
from hvdtrain.training.observers.trackers.content import DEFAULT_PROJECT, REPLACED, RUN_ID, Point, TrackedRun, row_of

_LAST_ROW = "hvdtrain.resumed_after_row"


class WandbWriter:
    def __init__(self, run: TrackedRun) -> None:
        self._run = run
        self._next_row = 0

    def connect(self) -> str:
        run = self._run
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        self._remote = remote = self._find_or_create(resume=None if is_offline else "allow")
        remote.config.update(run.parameters | run.details | {RUN_ID: run.id}, allow_val_change=True)
        for key in [key for key in remote.summary.keys() if key.startswith("result.")]:  # noqa: SIM118
            del remote.summary[key]  # left by an earlier start
        remote.define_metric("step", hidden=True)
        remote.define_metric("*", step_metric="step")
        self._next_row = max(self._next_row, _next_row(remote))
        if not is_offline:
            return remote.url or run.id
        # Offline, there is no way to know which steps an earlier start wrote. So each start writes the whole run, and
        # removes the earlier copies.
        folder = Path(remote.dir).parent
        # Marks the folder as ours, since other programs may have used the same WANDB_RUN_ID.
        (folder / (mark := f"hvdtrain-{run.id}")).touch()
        for earlier in folder.parent.glob("offline-run-*"):
            if earlier != folder and (run.id in earlier.name or (earlier / mark).exists()):
                shutil.rmtree(earlier, ignore_errors=True)
        return f"offline, in {folder}"

    def add(self, points: Sequence[Point]) -> None:
        for point in points:
            if (row := row_of(point.kind, point.step)) >= self._next_row:  # W&B accepts only increasing steps
                self._remote.log({"step": point.step, **point.values}, step=row, commit=True)
                self._next_row = row + 1

    def finish(self, result: dict[str, Any]) -> None:
        self._remote.summary.update({f"result.{key}": value for key, value in result.items() if value is not None})
        self._remote.finish(EXIT_FAILED if result["status"] == "failed" else EXIT_DONE)

    def _find_or_create(self, resume: Literal["allow"] | None) -> wandb.Run:
        """Returns the first of the runs WANDB_RUN_ID, ID, ID-2, ID-3 and so on whose steps all match this training."""
        run = self._run
        given = os.environ.get("WANDB_RUN_ID")
        ids = itertools.chain(filter(None, [given, run.id]), (f"{run.id}-{number}" for number in itertools.count(2)))
        while True:
            wanted = next(ids)
            remote = wandb.init(
                id=wanted,
                name=os.environ.get("WANDB_NAME") or run.name,
                project=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
                resume=resume,
            )
            tracked = dict(remote.config) | dict(remote.summary)
            if remote.id != wanted or not _next_row(remote):  # a sweep's agent sets the id itself
                return remote
            is_anothers = wanted == given and tracked.get(RUN_ID) != run.id
            if not (is_anothers or REPLACED in tracked):
                if not run.is_rewind_of(tracked, _next_row(remote)):
                    return remote
                remote.summary[REPLACED] = f"from step {run.step}"
            if wanted == given:
                warn(f"WANDB_RUN_ID={given} holds the steps of another training, so this one goes to a run of its own.")
            remote.finish(EXIT_FAILED if tracked.get("result.status") == "failed" else EXIT_DONE)


def _next_row(remote: wandb.Run) -> int:
    """Returns the W&B step that follows the run's last row.

    `remote.step` does not give this, because it is 0 in a resumed run until something has been logged. The summary's
    `_step` does, but a start that logs nothing loses that key, so a copy is kept."""
    last = int(remote.summary.get("_step", remote.summary.get(_LAST_ROW, -1)))
    if last >= 0:
        remote.summary[_LAST_ROW] = last
    return last + 1
