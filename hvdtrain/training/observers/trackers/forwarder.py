"""The process that talks to a tracker. It is separate so that the tracker's client can never block training.

It reads JSON lines: first the run, then points, then the result. Its exit code says whether the tracker got them
all."""

import importlib
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from hvdtrain.errors import EXIT_DONE, EXIT_FAILED, without_passwords
from hvdtrain.terminal import say, warn
from hvdtrain.training.observers.trackers.content import Point, TrackedRun, Writer
from hvdtrain.training.observers.trackers.services import SERVICES

_SECONDS_BETWEEN_SENDS = 1.0
_MAX_SECONDS_BETWEEN_TRIES = 30.0


class Inbox:
    def __init__(self) -> None:
        self.points: queue.SimpleQueue[Point] = queue.SimpleQueue()
        self.result: dict[str, Any] = {}
        self.is_complete = threading.Event()

    def fill_from(self, pipe: TextIO) -> None:
        for line in pipe:
            if not line.endswith("\n"):
                break
            if "result" in (message := json.loads(line)):
                self.result = message["result"]
                self.is_complete.set()
            else:
                self.points.put(Point(*message["point"]))
        os._exit(EXIT_FAILED)  # rank 0 has died; exit so that the next start is the only writer


def forward(inbox: Inbox, writer: Writer, title: str, announce: Callable[[str], None]) -> bool:
    """Sends points to the tracker, and returns whether all of them arrived.

    After a failure, it retries for as long as the run lasts, and once more after the run ends."""
    unsent: list[Point] = []
    pause = _SECONDS_BETWEEN_SENDS
    is_connected = False
    is_failing = False
    while True:
        is_last_try = inbox.is_complete.is_set()
        unsent += [inbox.points.get() for _ in range(inbox.points.qsize())]
        try:
            place = None if is_connected else writer.connect()
            writer.add(unsent)
            if is_last_try:
                writer.finish(inbox.result)
        except Exception as error:  # each client raises its own error types, and those of its libraries
            if not is_failing:
                warn(f"{title} does not take this run's metrics. Training goes on, and they are kept: {_cause(error)}")
            pause = min(2 * pause, _MAX_SECONDS_BETWEEN_TRIES)
            is_connected = False
            is_failing = True
        else:
            if place:
                announce(f"{title} {'has caught up with' if is_failing else 'tracks'} this run: {place}")
            unsent = []
            pause = _SECONDS_BETWEEN_SENDS
            is_connected = True
            is_failing = False
        if is_last_try:
            return not is_failing
        inbox.is_complete.wait(pause)


def _cause(error: Exception) -> str:
    """Returns a short error message. Passwords are removed before truncating, as a cut-off URL would not be matched."""
    return without_passwords(" ".join(str(error).split()))[:400]


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # W&B's stop button would otherwise end the tracking but not the run
    pipe = os.fdopen(os.dup(sys.stdin.fileno()))  # the interpreter aborts if it exits while a thread reads sys.stdin
    start = json.loads(pipe.readline())
    inbox = Inbox()
    threading.Thread(target=inbox.fill_from, args=[pipe], daemon=True).start()
    service = SERVICES[start["service"]]
    module, _, name = service.writer.partition(":")
    writer = getattr(importlib.import_module(f"{__package__}.{module}"), name)(TrackedRun(*start["run"]))
    announce = (lambda message: None) if start["is_quiet"] else say
    return EXIT_DONE if forward(inbox, writer, service.title, announce) else EXIT_FAILED


if __name__ == "__main__":
    sys.exit(main())
