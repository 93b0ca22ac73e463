"""Times work that all ranks do together. `bench`, `tune` and `doctor --gpu_check` all measure with it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice, repeat
from typing import TypeVar

from hvdtrain.cluster.connect import Cluster
from hvdtrain.engine.batch import Batch
from hvdtrain.engine.learner import Weights
from hvdtrain.engine.pacing import Pacer, StepMetrics
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.tasks.evaluation import Evaluator
from hvdtrain.training.replica import Replica

T = TypeVar("T")

CACHED_STEPS = 16  # a phase whose images all fit in the cache is timed by repeating this many steps
_MOST_CALLS = 512
_COLD_SECONDS = 2  # a first evaluation that is shorter than this may be mostly one-off setup


def timed(cluster: Cluster, work: Callable[[], T]) -> tuple[float, T]:
    """Returns the slowest rank's seconds, and this rank's result. All ranks must call it."""
    cluster.barrier()
    started = time.perf_counter()
    result = work()
    return max(cluster.allgather(time.perf_counter() - started)), result


def steady_seconds(cluster: Cluster, run: Callable[[int], object], seconds: float) -> tuple[float, int]:
    """Returns the time of one call, and the number of calls made. `run(n)` makes n calls, for about `seconds` in all.

    The first calls may only consume prefetched batches, so they count only if there is no time for more. All ranks make
    the same number of calls, because a call may be a collective."""

    def each_of(count: int) -> float:
        return timed(cluster, lambda: run(count))[0] / count

    first = 2 if seconds else 1
    each = each_of(first)
    if (more := min(int(seconds / each) - first, _MOST_CALLS)) < first:
        return each, first
    settling = max(first, more // 4)
    each = each_of(settling)
    if (more := min(int(seconds / each) - first - settling, _MOST_CALLS)) < first:
        return each, first + settling
    return each_of(more), first + settling + more


def train_steps(
    replica: Replica, steps: Iterable[tuple[PlannedPhase, Batch]], after_step: Callable[[], None] = lambda: None
) -> list[StepMetrics]:
    """Trains on each batch, with no logs or checkpoints. Returns when the device has finished."""
    with closing(Pacer(replica.step.metric_names)) as pacer:
        for phase, batch in steps:
            result, _ = replica.train_on(phase, batch)
            pacer.add(result)
            pacer.wait(leaving=1)
            replica.cluster.pulse.tick()
            after_step()
        pacer.wait()
        return pacer.take_finished()


def steps_of(phase: PlannedPhase, batches: Iterator[Batch], count: int) -> Iterator[tuple[PlannedPhase, Batch]]:
    return zip(repeat(phase), islice(batches, count))


def is_cached(replica: Replica, phase: PlannedPhase) -> bool:
    """Whether every rank keeps all of the phase's images decoded, so that only the first epoch decodes any."""
    slots = replica.resources.host_slots.get(phase.index)
    return not replica.cluster.any_rank(not (slots and slots.hold_all))


def evaluation_seconds(cluster: Cluster, evaluator: Evaluator, weights: Weights, seconds: float) -> tuple[float, float]:
    """Estimates the time of an evaluation that reads its images, and of one that finds them all cached in memory.

    It scores larger and larger samples of the set for about `seconds`. Each sample's time includes starting the input
    pipeline, so the lowest estimate is the most accurate."""
    everything = evaluator.data.batches
    images = sum(len(batch.indices) for batch in everything)

    def estimate(start: int, stop: int) -> tuple[float, float]:
        sample = everything[start:stop]
        share = sum(len(batch.indices) for batch in sample) / images
        return timed(cluster, lambda: evaluator.evaluate(weights, batches=sample))[0] / share, share

    start = 0
    stop = cluster.size
    lowest = math.inf
    while True:
        whole, share = estimate(start, stop)
        lowest = min(lowest, whole)
        if lowest * share > (seconds / 2 if start else max(seconds, _COLD_SECONDS)) or 2 * stop > len(everything):
            return lowest, min(lowest, estimate(start, stop)[0]) if evaluator.data.keeps_images else lowest
        start = stop  # use new batches each time, because batches that were read are cached
        stop *= 2
