"""Finds a rank that slows the others.

Every rank's step takes equally long, since the fast ones wait in the allreduce. So the ranks time their own work."""

import time
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import Any

from hvdtrain.engine.allreduce import Sums
from hvdtrain.strategy.plan import PlannedStep
from hvdtrain.training.replica import Replica

_PERIOD = 100  # steps between comparisons
_OFFSET = 40
_FEWEST_TIMINGS = 3
_SLOWDOWN = 1.3
_SECONDS_WORTH_NAMING = 0.02


class Stragglers:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._timings: deque[tuple[float, int]] = deque(maxlen=3 * _FEWEST_TIMINGS)  # seconds and samples

    def is_timed(self, at: PlannedStep) -> bool:
        """Timing a step keeps it from overlapping with anything, so only few are timed where that matters."""
        replica = self._replica
        if replica.cluster.size == 1 or replica.cluster.device.is_gpu:
            return replica.cluster.size > 1 and self.is_due(at.step + 1)
        is_free = not replica.phases[at.phase.index].overlap
        return is_free or self.is_due(at.step + 1) or (len(self._timings) < _FEWEST_TIMINGS and at.step % 4 == 3)

    def is_due(self, step: int) -> bool:
        return step % _PERIOD == _OFFSET

    def stopwatch(self, at: PlannedStep, waited: float) -> Callable[[Sums], None]:
        """Starts to time a step that has `waited` for its input. Call the result with the rank's own sums."""
        started = time.monotonic() - waited
        samples = sum(self._replica.share(at.phase).micro_batch_sizes)

        def stop(sums: Sums) -> None:
            sums.metrics.numpy()
            self._timings.append((time.monotonic() - started, samples))

        return stop

    def compare(self) -> dict[str, Any] | None:
        """Returns the rank that holds the others up, if there is one. All ranks must call it."""
        cluster = self._replica.cluster
        if cluster.size == 1 or len(self._timings) < _FEWEST_TIMINGS:
            return None
        own = median(seconds for seconds, _ in self._timings), median(it / count for it, count in self._timings)
        everyone = cluster.allgather((*own, cluster.host))
        rank = max(range(cluster.size), key=everyone.__getitem__)
        seconds, a_sample, host = everyone.pop(rank)
        usual = median(it[0] for it in everyone)
        # A larger share of the batch is no fault of the rank's.
        slowdown = min(seconds / usual, a_sample / median(it[1] for it in everyone))
        if slowdown < _SLOWDOWN or seconds - usual < _SECONDS_WORTH_NAMING:
            return None
        return {"rank": rank, "host": host, "slowdown": slowdown}
