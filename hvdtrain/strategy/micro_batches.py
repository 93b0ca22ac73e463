"""Divides a global batch into micro-batches, and assigns them to the running ranks.

A global batch is made of slices, and a slice is split into parts if it does not fit in memory. Each rank takes the
same number of whole parts. The parts that are left over are cut into pieces, so that no rank waits for another."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.strategy.plan import Plan
from hvdtrain.strategy.table import Table

_TOLERATED = 1.05  # of an even share. Up to this, whole parts are faster than pieces, which need their own programs
_FEWEST_FOR_BATCH_NORM = 8

Grain = int | None  # the fewest samples in a piece, or None if parts are not cut


@dataclass(frozen=True)
class MicroBatchRange:
    """The samples that go through the model together: a part of a slice, or a piece of a part."""

    offset: int  # of the part, within the global batch
    size: int
    cut_from: int = 0  # for a piece, the size of its part
    skipped: int = 0  # the part's samples that earlier pieces have taken

    @property
    def rows(self) -> np.ndarray:
        """The samples' positions in the part.

        Pieces take samples from both ends in turn, because mixup pairs the first sample with the last."""
        if not self.cut_from:
            return np.arange(self.size)
        turns = np.arange(self.skipped, self.skipped + self.size)
        return np.sort(np.where(turns % 2, self.cut_from - 1 - turns // 2, turns // 2))


def grain_for(table: Table, has_batch_norm: bool = False, has_random_layers: bool = False) -> Grain:
    """Returns how finely a part can be cut.

    A user's task may compare samples with each other, and Keras's random layers draw by the shape of their input, so
    cutting would change their results. Batch norm's results change in any case, and it needs several samples."""
    if (
        (table.task and not table.distills_features)
        or table.sync_batch_norm
        or (has_random_layers and not has_batch_norm)
    ):
        return None
    if has_batch_norm:
        return _FEWEST_FOR_BATCH_NORM
    return 2 if any(phase.mixup or phase.cutmix for phase in table.phases) else 1


def micro_batches_of_rank(
    batch_size: int, slices: int, parts: int, rank: int, running: int, grain: Grain = None
) -> list[MicroBatchRange]:
    count = slices * parts

    def part(number: int) -> MicroBatchRange:
        start, end = (batch_size * it // parts for it in (number, number + 1))
        return MicroBatchRange(start, end - start)

    if grain is None or math.ceil(count / running) <= _TOLERATED * count / running:
        return [part(number) for number in range(rank, count, running)]
    whole = count - count % running
    grains = max(1, batch_size // parts // grain)  # in a part
    first, last = ((count - whole) * grains * it // running for it in (rank, rank + 1))
    own = [part(number) for number in range(rank, whole, running)]
    for number, taken in itertools.groupby(range(first, last), key=lambda it: it // grains):
        places = [it % grains for it in taken]
        own.append(_piece(part(whole + number), places[0], places[-1] + 1, grains, min(grain, 2)))
    return own


def _piece(part: MicroBatchRange, first: int, last: int, grains: int, unit: int) -> MicroBatchRange:
    """Returns the grains of a part from `first` up to `last`. Each cut falls on a multiple of `unit` samples."""
    start, end = (part.size if it == grains else part.size // unit * it // grains * unit for it in (first, last))
    return part if end - start == part.size else MicroBatchRange(part.offset, end - start, part.size, start)


def positions_of(micro_batches: Sequence[MicroBatchRange]) -> np.ndarray:
    """Returns the position of each sample in the global batch."""
    return np.concatenate([it.offset + it.rows for it in micro_batches])


def parts_per_slice(plan: Plan, running: int, earlier: list[int] | None = None, grain: Grain = None) -> list[int]:
    """Returns, for each phase, how many parts to split a slice into so that every rank has work.

    A count is never lower than the one in `earlier`, unless the batch size is too small for that."""
    needed = math.ceil(running / plan.slices)
    earlier = earlier or []
    counts = []
    for phase in plan.phases:
        batch_size = phase.settings.batch_size
        if needed > batch_size:
            raise InputError(
                f"{plan.table.place('phases', phase.index, 'batch_size')}: a global batch of {phase.global_batch} "
                f"cannot be shared between {running} ranks. Start fewer ranks or raise batch_size."
            )
        kept = min(earlier[phase.index] if phase.index < len(earlier) else 1, batch_size)
        has_pieces_for_all = grain is not None and kept * (batch_size // kept // grain) >= needed
        counts.append(kept if has_pieces_for_all else max(needed, kept))
    if plan.table.sync_batch_norm and any(parts * plan.slices != running for parts in counts):
        raise InputError(
            f"{plan.table.place('sync_batch_norm')}: sync_batch_norm cannot be combined with gradient accumulation, "
            f"which {running} rank(s) need for this table. Run {max(counts) * plan.slices} ranks, or turn it off."
        )
    return counts


def rank_count_advice(plan: Plan, running: int, grain: Grain) -> str | None:
    """Returns a warning that ranks will be idle, or None if `running` ranks share the work about evenly."""
    slices = plan.slices
    busiest = max(step_time(phase.settings.batch_size, slices, running, grain) for phase in plan.phases)
    if (idle := 1 - slices / (running * busiest)) < 0.1:
        return None
    even = [count for count in range(1, slices + 1) if slices % count == 0]
    why = "which are not cut" if grain is None else "which are too small to cut evenly"
    return (
        f"{running} ranks are idle {idle:.0%} of the time, because this table's batch has {slices} slices, {why}. "
        f"The counts that share it evenly are {', '.join(map(str, even))} and multiples of {slices}."
    )


def step_time(batch_size: int, slices: int, running: int, grain: Grain) -> float:
    """Returns the duration of a step, in units of the time that one slice takes.

    A step lasts until the rank with the most samples has finished."""
    needed = math.ceil(running / slices)
    parts = 1 if grain is not None and batch_size // grain >= needed else needed
    shares = (micro_batches_of_rank(batch_size, slices, parts, rank, running, grain) for rank in range(running))
    return max(sum(it.size for it in share) for share in shares) / batch_size
