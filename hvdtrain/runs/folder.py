"""The files of a run folder."""

import errno
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvdtrain.atomic import PARTIAL_SUFFIX, write_atomically
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.runs.checkpoint import CHECKSUMS, STATE, TENSORS
from hvdtrain.runs.checkpoint_store import CheckpointStore
from hvdtrain.runs.details import remove_details
from hvdtrain.runs.liveness import LOCK, Claimant, RunLock, read_heartbeat
from hvdtrain.runs.records import read_records

FORMAT_VERSION = 1
EVENTS_SUFFIX = ".hvdtrain"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.address = path  # the location that the user gave, which may differ from `path`
        self.text_log = path / "hvd_train.txt"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.table = path / "strategy.json"
        self.stop_file = path / "STOP"
        # Marks a stop by STOP file until the next start, so that the Slurm job is not requeued.
        self.obeyed_stop_file = path / ".hvdtrain-stopped"
        self.exports = path / "hvdtrain-exports"
        self.profiles = path / "hvdtrain-profile"
        self.details = path / "details"
        self.checkpoints = CheckpointStore(path, self.check_held)
        self._cleared_for = path / ".hvdtrain-cleared"
        self._lock: RunLock | None = None
        self.last_heartbeat: dict[str, Any] | None = None  # of the job that had the folder before it was claimed

    def claim(self, claimant: Claimant | None = None) -> RunLock:
        try:
            self.refuse_foreign_files()
            self.path.mkdir(parents=True, exist_ok=True)
            self.last_heartbeat = read_heartbeat(self.path)
            self._lock = RunLock(self.path, claimant or Claimant())
            self.checkpoints.remove_partial()
            for file in self._files():
                for partial in self.path.glob(f".{file.name}.*{PARTIAL_SUFFIX}"):
                    partial.unlink()
        except OSError as error:
            raise InputError(f"--log_dir {self.path}: cannot be written: {error.strerror}.") from error
        return self._lock

    def check_held(self) -> None:
        if self._lock:
            self._lock.check()

    def raise_if_failed(self) -> None:
        """Raises any failure that the background threads have found."""
        if self._lock and self._lock.seems_lost:
            self._lock.check()

    def deliver(self, on_progress: Callable[[], None]) -> None:
        """Returns once everything that has been written has reached `address`."""

    def hand_over(self) -> None:
        """Gives up the folder. The job calls this last, however it ends, and the call never fails or takes long."""

    @contextmanager
    def writing(self, target: Path) -> Iterator[None]:
        """Guards a change to the folder, and must wrap every such change.

        It checks that this job holds the lock, and turns a failed write into an error that names the newest checkpoint.
        """
        self.check_held()
        try:
            yield
        except OSError as error:
            self.check_held()
            fix = "Make room there" if error.errno in _NO_ROOM else "Put that right"
            raise HvdtrainError(
                f"{target} cannot be written: {error.strerror or error}. {self.checkpoints.describe()} "
                f"{fix}, and run the same command again, without --clear_log."
            ) from error

    def was_cleared_for(self, job_name: str | None) -> bool:
        return job_name is not None and _read_object(self._cleared_for).get("job") == job_name

    def clear(self, job_name: str | None = None) -> None:
        """Deletes the run's files, and records that `job_name` has cleared the folder.

        The name is recorded last, so that a restart finishes the job if a kill interrupted the clearing.
        """
        for file in [self._cleared_for, *self._files(), *self.path.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}")]:
            file.unlink(missing_ok=True)
        self.checkpoints.clear()
        remove_details(self.details)
        for folder in (self.exports, self.profiles):
            shutil.rmtree(folder, ignore_errors=True)
        if job_name is not None:
            write_atomically(self._cleared_for, json.dumps({"job": job_name}))

    def read_summary(self) -> dict[str, Any]:
        summary = _read_object(self.summary)
        if not isinstance(summary.get("format"), int) or "hvdtrain" not in summary:
            return {}
        if summary["format"] > FORMAT_VERSION:
            raise InputError(f"{self.path} is in run format {summary['format']}, which needs a newer hvdtrain.")
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        with self.writing(self.summary):
            write_atomically(self.summary, json.dumps(summary, indent=2) + "\n")

    def read_metrics(self, with_samples: bool = True) -> list[dict[str, Any]]:
        try:
            with self.metrics.open(encoding="utf-8-sig", errors="replace") as lines:
                return [it for it in read_records(lines, self.metrics) if with_samples or it["kind"] != "samples"]
        except OSError as error:
            raise InputError(f"{self.metrics}: cannot be read: {error}. Is {self.path} a run's --log_dir?") from error

    def settled_ranks(self) -> int | None:
        """Returns the rank count that this folder's run is fixed to, or None if the run has not taken a step."""
        if listing := self.checkpoints.listing():
            stored = _read_object(listing[-1][1] / STATE).get("table") or _read_object(self.table)
            return stored.get("ranks")
        return _read_object(self.table).get("ranks") if self.metrics.exists() and self.metrics.stat().st_size else None

    def refuse_foreign_files(self) -> None:
        steps = [folder for _, folder in self.checkpoints.listing()]
        has_our_checkpoint = any((folder / name).exists() for folder in steps for name in (TENSORS, CHECKSUMS))
        is_ours = (self.path / LOCK).exists() or self.read_summary() or has_our_checkpoint
        if not is_ours and (taken := [file.name for file in [*self._files(), *steps[:1]] if file.exists()]):
            raise InputError(
                f"{self.path}: holds {', '.join(taken)}, which hvdtrain did not write and would overwrite. "
                "Choose another --log_dir."
            )

    def _files(self) -> list[Path]:
        return [self.summary, self.text_log, self.metrics, self.table]


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
