"""Divides a global batch into micro-batches, and assigns them to the running ranks."""

import math
from dataclasses import dataclass
from fractions import Fraction

from hvdtrain.errors import InputError
from hvdtrain.strategy.plan import Plan


@dataclass(frozen=True)
class MicroBatchRange:
    """The samples that go through the model together: a slice of the global batch, or a part of a slice."""

    offset: int  # within the global batch
    size: int


def micro_batches_of_rank(batch_size: int, slices: int, parts: int, rank: int, running: int) -> list[MicroBatchRange]:
    edges = [batch_size * part // parts for part in range(parts + 1)]
    everyone = [
        MicroBatchRange(index * batch_size + edges[part], edges[part + 1] - edges[part])
        for index in range(slices)
        for part in range(parts)
    ]
    return everyone[rank::running]


def parts_per_slice(plan: Plan, running: int, earlier: list[int] | None = None) -> list[int]:
    """Returns, for each phase, how many parts to split a slice into so that every rank has work.

    A count is never lower than the one in `earlier`, unless the batch size is too small for that."""
    needed = math.ceil(running / plan.slices)
    earlier = earlier or []
    counts = []
    for phase in plan.phases:
        if needed > phase.settings.batch_size:
            raise InputError(
                f"{plan.table.place('phases', phase.index, 'batch_size')}: a global batch of {phase.global_batch} "
                f"cannot be shared between {running} ranks. Start fewer ranks or raise batch_size."
            )
        kept = earlier[phase.index] if phase.index < len(earlier) else 1
        counts.append(min(max(needed, kept), phase.settings.batch_size))
    if plan.table.sync_batch_norm and any(parts * plan.slices != running for parts in counts):
        raise InputError(
            f"{plan.table.place('sync_batch_norm')}: sync_batch_norm cannot be combined with gradient accumulation, "
            f"which {running} rank(s) need for this table. Run {max(counts) * plan.slices} ranks, or turn it off."
        )
    return counts


def rank_count_advice(plan: Plan, running: int) -> str | None:
    """Returns a warning that some ranks will be idle, or None if the work divides evenly between `running` ranks."""
    slices = plan.slices
    if not (idle := 1 - slices / (running * step_time(slices, running))):
        return None
    as_fast = next(count for count in range(1, running + 1) if step_time(slices, count) <= step_time(slices, running))
    even = [count for count in range(1, slices + 1) if slices % count == 0]
    comparison = f"are no faster than {as_fast}" if as_fast < running else f"are idle {float(idle):.0%} of the time"
    if running < slices:
        comparison += f", and take {step_time(slices, running)} times as long as {slices}"
    return (
        f"{running} ranks {comparison}, because this table's batch has {slices} slices. "
        f"The counts that share it evenly are {', '.join(map(str, even))} and multiples of {slices}."
    )


def step_time(slices: int, running: int) -> Fraction:
    """Returns the duration of a step, in units of the time that one slice takes.

    A step lasts until the rank with the most micro-batches has finished."""
    parts = math.ceil(running / slices)
    return Fraction(math.ceil(slices * parts / running), parts)
