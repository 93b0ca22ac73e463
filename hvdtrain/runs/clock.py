"""Tracks how a run has spent its time, across restarts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """Counts only the time that led to the saved state, and nothing that a restart has lost. See `Goodput`."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._earlier = 0.0
        self._parts: dict[str, float] = dict.fromkeys(("train", "input", "compile", "eval", "save"), 0.0)

    def resume(self, reading: dict[str, float]) -> None:
        self._earlier = reading.get("total", 0)
        self._parts = {part: seconds + reading.get(part, 0) for part, seconds in self._parts.items()}

    def adopt(self, reading: dict[str, float], this_start: float, as_of: float) -> None:
        """Takes over another rank's clock, which was read at about the time `as_of` of the monotonic clock."""
        self._started = as_of - this_start
        self._earlier = reading["total"] - this_start
        self._parts = {part: reading[part] for part in self._parts}

    @property
    def this_start(self) -> float:
        return time.monotonic() - self._started

    @property
    def total(self) -> float:
        return self._earlier + self.this_start

    def reading(self) -> dict[str, float]:
        return {"total": self.total, **self._parts}

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._parts[part] += time.monotonic() - started
