"""The progress counters that a rank's main thread updates for the watchdog."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Beat(NamedTuple):
    ticks: int  # increases on any progress
    arrivals: int  # collectives reached; when all ranks are stuck, the rank with the fewest is blocking the rest
    activity: str
    is_slow: bool


class Pulse:
    def __init__(self) -> None:
        self._ticks = self._arrivals = 0
        self.last_tick = time.monotonic()
        self._activity = ("starting", True)
        self.arrivals_in_graph: Callable[[], int] = lambda: 0

    def tick(self) -> None:
        self._ticks += 1
        self.last_tick = time.monotonic()

    def arrive(self) -> None:
        self._arrivals += 1
        self.tick()

    def recount(self) -> None:
        """Counts arrivals from 0 again, so that ranks of different ages can be compared."""
        self._arrivals = -self.arrivals_in_graph()

    @contextmanager
    def doing(self, activity: str, slow: bool = False) -> Iterator[None]:
        """Records the rank's current activity. A slow activity, such as compiling or saving, gets a longer timeout."""
        outer = self._activity
        self._activity = (activity, slow)
        self.tick()
        yield  # after an error, the activity stays set so that the error message can name it
        self.tick()
        self._activity = outer

    def recover(self) -> None:
        """Forgets the activities that an error has interrupted."""
        self._activity = ("waiting for the other ranks", False)

    def beat(self) -> Beat:
        return Beat(self._ticks, self._arrivals + self.arrivals_in_graph(), *self._activity)
