"""How the running ranks divide a global batch."""

import math
from dataclasses import dataclass

from hvdtrain.errors import InputError
from hvdtrain.strategy.plan import Plan


@dataclass(frozen=True)
class Piece:
    """A slice, or part of a split slice: the samples that go through the model together."""

    offset: int  # within the global batch
    size: int


def pieces_of_rank(batch_size: int, slices: int, split: int, rank: int, running: int) -> list[Piece]:
    edges = [batch_size * part // split for part in range(split + 1)]
    everyone = [
        Piece(index * batch_size + edges[part], edges[part + 1] - edges[part])
        for index in range(slices)
        for part in range(split)
    ]
    return everyone[rank::running]


def splits_for(plan: Plan, running: int, earlier: list[int] | None = None) -> list[int]:
    """For each phase, the parts that a slice needs so that every rank has work; never fewer than `earlier`."""
    needed, earlier = math.ceil(running / plan.slices), earlier or []
    splits = []
    for phase in plan.phases:
        if needed > phase.settings.batch_size:
            raise InputError(
                f"{plan.table.place('phases', phase.index, 'batch_size')}: a global batch of {phase.global_batch} "
                f"cannot be shared between {running} ranks. Start fewer ranks or raise batch_size."
            )
        kept = earlier[phase.index] if phase.index < len(earlier) else 1
        splits.append(min(max(needed, kept), phase.settings.batch_size))
    if plan.table.sync_batch_norm and any(split * plan.slices != running for split in splits):
        raise InputError(
            f"{plan.table.place('sync_batch_norm')}: sync_batch_norm cannot be combined with gradient accumulation, "
            f"which {running} rank(s) need for this table. Run {max(splits) * plan.slices} ranks, or turn it off."
        )
    return splits
