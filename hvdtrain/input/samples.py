"""Which samples a rank takes in each step, and how each is cropped. A pure function of the table and the step."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hvdtrain.datasets.shards.splits import Split
from hvdtrain.input.augmentation import crops
from hvdtrain.input.augmentation.effects import effect_draws
from hvdtrain.input.caches.slots import NO_SLOT, Slots
from hvdtrain.input.decoding import shrinks_for
from hvdtrain.input.order import Order
from hvdtrain.input.randomness import Stream, key, uniforms
from hvdtrain.runs.job import Job
from hvdtrain.strategy.micro_batches import MicroBatchRange, positions_of
from hvdtrain.strategy.plan import PlannedStep
from hvdtrain.strategy.table import Phase, Table

_SAMPLES_AT_ONCE = 2048  # each draw has a fixed cost of a millisecond, so small batches are drawn together


class Samples(NamedTuple):
    """A rank's samples for one step, with a row for each. Synthetic vectors have only `indices`."""

    indices: np.ndarray
    addresses: np.ndarray
    crops: np.ndarray  # the columns of `crops.Crop`
    effects: np.ndarray


def draw_samples(
    job: Job, micro_batches: Sequence[Sequence[MicroBatchRange]], slots: Sequence[Slots | None], steps: Iterable[int]
) -> Iterator[tuple[PlannedStep, Samples]]:
    """Yields each step's plan and this rank's samples. `micro_batches` and `slots` have an entry for each phase."""
    for phase, in_phase in itertools.groupby(map(job.plan.at, steps), key=lambda at: at.phase):
        split = job.training_split(phase)
        order = Order(job.table.seed, phase, split.labels if split else None)
        offsets = positions_of(micro_batches[phase.index])
        for epoch, alike in itertools.groupby(in_phase, key=lambda at: at.epoch):
            while block := list(itertools.islice(alike, -(-_SAMPLES_AT_ONCE // len(offsets)))):
                starts = np.array([at.position for at in block])
                indices = order.indices(epoch, starts, offsets)
                positions = (starts[:, None] + offsets).ravel()
                drawn = _draw(job, block[0], indices, positions, slots[phase.index])
                for first, at in zip(range(0, len(indices), len(offsets)), block, strict=True):
                    yield at, Samples(*(column[first : first + len(offsets)] for column in drawn))


def teachers_crop(table: Table, phase: Phase, epoch: int) -> int:
    """Returns which of an image's crops an epoch of feature distillation uses. They repeat, to spare the teacher."""
    return epoch % table.teacher_crops if phase.crop_area[0] < 1 else 0


def teachers_windows(table: Table, phase: Phase, split: Split, crop: int, indices: np.ndarray) -> np.ndarray:
    draws = uniforms(key(table.seed, Stream.TEACHER_CROP, crop), indices, crops.CROP_DRAWS)
    return crops.random_windows(split.sizes[indices], phase, draws)


def _draw(job: Job, at: PlannedStep, indices: np.ndarray, positions: np.ndarray, slots: Slots | None) -> Samples:
    """Draws the crop, the flips and the effects' random numbers for each sample.

    They depend on the position in the epoch, not on the image, so each copy of a repeated image is cropped
    differently."""
    settings = at.phase.settings
    split = job.training_split(at.phase)
    if split is None:
        return Samples(indices, *np.empty((3, len(indices), 0)))

    def numbers(stream: Stream, count: int) -> np.ndarray:
        return uniforms(key(job.table.seed, stream, at.epoch), positions, count)

    sizes = split.sizes[indices]
    draws = numbers(Stream.CROP, crops.CROP_DRAWS)
    if job.table.distills_features:
        windows = teachers_windows(job.table, settings, split, teachers_crop(job.table, settings, at.epoch), indices)
    else:
        windows = crops.random_windows(sizes, settings, draws)
    shrinks = shrinks_for(windows[:, 2:], settings.image_size)
    slot, offset = slots.of(indices, shrinks) if slots else np.full((2, len(indices)), NO_SLOT)
    flip_draws = draws[:, -1]
    if settings.flip == "alternating":  # each image is mirrored in every second epoch, and so shows both sides soonest
        flip_draws = (uniforms(key(job.table.seed, Stream.FIRST_FLIP), indices, 1)[:, 0] + at.epoch % 2 / 2) % 1
    flips = crops.random_flips(settings, flip_draws, numbers(Stream.FLIP_VERTICAL, 1)[:, 0])
    return Samples(
        indices,
        split.addresses(indices),
        np.column_stack(crops.Crop(slot, offset, shrinks, flips, sizes[:, 1], *windows.T)),
        numbers(Stream.EFFECTS, effect_draws(settings)),
    )
