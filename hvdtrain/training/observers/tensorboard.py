"""Writes TensorBoard's event file and profiles, using only TensorFlow."""

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tensorflow as tf

from hvdtrain.cluster.pulse import Pulse
from hvdtrain.datasets.shards.tfrecord import frame
from hvdtrain.runs.folder import EVENTS_SUFFIX, RunFolder
from hvdtrain.runs.logs import Record
from hvdtrain.strategy.plan import PlannedStep
from hvdtrain.training.observers import Observer

_NOT_PLOTTED = ("step", "epoch", "phase", "seconds", "number", "count", "batch_size", "global_batch", "skipped_steps")
_Event = tf.compat.v1.Event
_Summary = tf.compat.v1.Summary
_SessionLog = tf.compat.v1.SessionLog


class TensorBoard(Observer):
    def __init__(self, folder: RunFolder, first_step: int, keeps: Callable[[Record], bool]) -> None:
        self._folder = folder
        self._keeps = keeps
        self._path = folder.path / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}{EVENTS_SUFFIX}"
        self._write(file_version="brain.Event:2")
        # Makes TensorBoard drop what a killed job logged after the checkpoint.
        self._write(step=first_step, session_log=_SessionLog(status=_SessionLog.START))

    def on_record(self, record: Record) -> None:
        if not self._keeps(record):
            return
        values = [
            _Summary.Value(tag=f"{record['kind']}/{name}", simple_value=value)
            for name, value in record.items()
            if isinstance(value, int | float) and name not in _NOT_PLOTTED
        ]
        self._write(step=record["step"], summary=_Summary(value=values))

    def _write(self, **fields: Any) -> None:
        with self._folder.writing(self._path), self._path.open("ab") as file:
            file.write(frame(_Event(wall_time=time.time(), **fields).SerializeToString()))


class Profiler(Observer):
    def __init__(self, folder: Path, first_step: int, last_step: int, pulse: Pulse) -> None:
        self._folder = folder
        self._first_step = first_step
        self._last_step = last_step
        self._pulse = pulse
        self._profiling = ExitStack()

    def before_step(self, at: PlannedStep) -> None:
        if at.step == self._first_step:
            self._profiling.enter_context(tf.profiler.experimental.Profile(str(self._folder)))

    def on_record(self, record: Record) -> None:
        if record["kind"] == "train" and record["step"] == self._last_step:
            self.close()

    def on_end(self, summary: dict[str, Any]) -> None:
        self.close()

    def close(self) -> None:
        with self._pulse.doing("writing the profile", slow=True):
            self._profiling.close()
