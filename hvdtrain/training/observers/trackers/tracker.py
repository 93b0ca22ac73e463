"""Sends a run to MLflow or Weights & Biases through another process. Only `close` blocks, and nothing here raises."""

import hashlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.logs import Record
from hvdtrain.runs.options import TrainOptions
from hvdtrain.signals import shielding_children
from hvdtrain.terminal import warn
from hvdtrain.training.observers import Observer
from hvdtrain.training.observers.trackers import forwarder
from hvdtrain.training.observers.trackers.content import TABLE_HASH, TrackedRun, flattened, point_of, row_of
from hvdtrain.training.observers.trackers.services import SERVICES

_KINDS = ("train", "eval")
_LEFT_OUT_OF_RESULT = ("format", "worst_classes")


class Tracker(Observer):
    def __init__(
        self,
        options: TrainOptions,
        state: RunState,
        summary: dict[str, Any],
        metrics: str,
        keeps: Callable[[Record], bool],
    ) -> None:
        """`metrics` is the text of metrics.jsonl so far. All of it is sent again, to fill any gap in the tracker."""
        assert options.tracker
        self._service = SERVICES[options.tracker]
        self._timeout = options.tracker_timeout
        self._keeps = keeps
        saved = [record for record in map(json.loads, metrics.splitlines()) if record.get("kind") in _KINDS]
        run = _tracked_run(options, state, summary, saved)
        self._messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._is_closed = False
        with shielding_children():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", forwarder.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=self._service.defaults | os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._messages.put({"service": options.tracker, "run": run, "is_quiet": not options.verbosity})
        for record in saved:
            self._messages.put({"point": point_of(record, run.started + record.get("seconds", 0))})
        self._thread = threading.Thread(target=self._write, name="tracker", daemon=True)
        self._thread.start()

    def on_record(self, record: Record) -> None:
        if self._keeps(record):
            self._messages.put({"point": point_of(record, time.time())})

    def on_end(self, summary: dict[str, Any]) -> None:
        result = {key: value for key, value in summary.items() if key not in _LEFT_OUT_OF_RESULT}
        self._messages.put({"result": flattened(result)})

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._timeout)
        if self._process.returncode is None:
            self._kill()
        self._messages.put(None)
        if self._process.returncode != 0:
            warn(
                f"{self._service.title} lacks the end of this run. The run folder has it all, and the same command "
                "sends what is missing, even once the run is done."
            )

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:  # `close` reports a process that has died
            while message := self._messages.get():
                pipe.write(json.dumps(message, default=str).encode() + b"\n")
                pipe.flush()

    def _kill(self) -> None:
        with suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # the process may be stuck in a file system call
            self._process.wait(1)


def _tracked_run(options: TrainOptions, state: RunState, summary: dict[str, Any], saved: list[Record]) -> TrackedRun:
    """Describes the run for the tracker.

    The id is derived from the checkpoint alone, so it is the same on any machine and needs no extra storage."""
    assert options.log_dir
    details = {key: summary[key] for key in ("hvdtrain", "data_dir", "world_size", "total_steps")}
    details |= {"log_dir": str(options.log_dir), "strategy": str(options.strategy), "host": socket.gethostname()}
    details |= {"precision": state.precision, "step": state.step}
    table = json.dumps(state.table, sort_keys=True, default=str)
    return TrackedRun(
        id=hashlib.sha256(repr(state.started).encode()).hexdigest()[:16],
        name=options.log_dir.name or "run",
        started=state.started,
        parameters=flattened(state.table),
        details=flattened({"start": details}) | {TABLE_HASH: hashlib.sha256(table.encode()).hexdigest()},
        step=state.step,
        next_row=max((row_of(record["kind"], record["step"]) + 1 for record in saved), default=0),
    )
