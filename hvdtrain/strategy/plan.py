"""Compiles a table and the size of its data set into a plan, which gives the settings of every step."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from hvdtrain.errors import InputError
from hvdtrain.strategy.schedules import SCHEDULES
from hvdtrain.strategy.table import Phase, Table

FEATURE_BYTES = 2**30  # the most memory for keeping a frozen backbone's features


@dataclass(frozen=True)
class PlannedPhase:
    index: int
    settings: Phase
    images: int
    global_batch: int
    start_step: int
    end_step: int  # exclusive

    @property
    def batches_to_measure(self) -> int:
        return batches_to_measure(self.images, self.global_batch, self.settings.image_size)


@dataclass(frozen=True)
class PlannedStep:
    """One step's settings. Its samples are the `phase.global_batch` that start at `position` in the epoch's order."""

    step: int
    phase: PlannedPhase
    epoch: int
    position: int
    lr: float
    momentum: float

    @property
    def fractional_epoch(self) -> float:
        return self.epoch + self.position / self.phase.images


@dataclass(frozen=True)
class _Stretch:
    """The part of a phase that lies within one epoch."""

    start_step: int
    phase: int
    epoch: int
    position: int


class Plan:
    def __init__(self, table: Table, images: int | Sequence[int]) -> None:
        """`table.ranks` must be set. `images` is the training set's size, or a list of its size in each phase."""
        assert table.ranks is not None
        self.table = table
        self.slices = table.ranks
        self.phases: list[PlannedPhase] = []
        self.total_steps = 0
        self._stretches: list[_Stretch] = []
        counts = [images] * len(table.phases) if isinstance(images, int) else images
        for phase, count in zip(table.phases, counts, strict=True):
            self._add_phase(phase, count)

    def _add_phase(self, phase: Phase, images: int) -> None:
        index = len(self.phases)
        start_step = self.total_steps
        global_batch = phase.batch_size * self.slices
        start, end = map(_exact, phase.epoch)
        for epoch in range(math.floor(start), math.ceil(end)):
            first = math.floor(max(start - epoch, Fraction(0)) * images)
            last = math.floor(min(end - epoch, Fraction(1)) * images)
            if steps := (last - first) // global_batch:
                self._stretches.append(_Stretch(self.total_steps, index, epoch, first))
                self.total_steps += steps
        if self.total_steps == start_step:
            raise InputError(
                f"{self.table.place('phases', index)}: phase {index + 1} has no steps: epochs {phase.epoch[0]:g} to "
                f"{phase.epoch[1]:g} of {images:,} images never fill a global batch of {global_batch:,} "
                f"({phase.batch_size} x {self.slices} ranks). Lower batch_size or lengthen the phase."
            )
        self.phases.append(PlannedPhase(index, phase, images, global_batch, start_step, self.total_steps))

    def at(self, step: int) -> PlannedStep:
        if not 0 <= step < self.total_steps:
            raise InputError(f"there is no step {step}: this plan runs steps 0 to {self.total_steps - 1}.")
        stretch = self._stretches[bisect_right(self._stretches, step, key=lambda part: part.start_step) - 1]
        phase = self.phases[stretch.phase]
        settings = phase.settings
        start, end = settings.epoch
        t = (step - phase.start_step) / (phase.end_step - phase.start_step)
        return PlannedStep(
            step=step,
            phase=phase,
            epoch=stretch.epoch,
            position=stretch.position + (step - stretch.start_step) * phase.global_batch,
            lr=settings.rate(t if settings.lr_every == "step" else max(stretch.epoch - start, 0) / (end - start)),
            momentum=SCHEDULES["linear"](*settings.momentum, t, 1) if settings.momentum else self.table.momentum,
        )

    def epochs_after(self, steps_done: int) -> float:
        return self.at(steps_done).fractional_epoch if steps_done < self.total_steps else self.table.phases[-1].epoch[1]

    def completes_period(self, steps_done: int, epochs: float) -> bool:
        """Whether the latest step was the last of a period of `epochs` epochs, or of the run."""
        if steps_done in (0, self.total_steps) or epochs == 0:
            return steps_done == self.total_steps
        return self._period(steps_done - 1, epochs) != self._period(steps_done, epochs)

    def evaluates_after(self, steps_done: int) -> bool:
        return self.table.eval.enabled and self.completes_period(steps_done, self.table.eval.every_epochs)

    def evaluation_count(self) -> int:
        every = self.table.eval.every_epochs
        step = 0
        count = 0
        if every == 0 or not self.table.eval.enabled:
            return int(self.table.eval.enabled)
        while step < self.total_steps:
            step = bisect_right(
                range(self.total_steps), self._period(step, every), key=lambda at: self._period(at, every)
            )
            count += 1
        return count

    def _period(self, step: int, epochs: float) -> int:
        at = self.at(step)
        return (at.epoch + Fraction(at.position, at.phase.images)) // _exact(epochs)


def batches_to_measure(images: int, global_batch: int, image_size: tuple[int, int]) -> int:
    """Returns the number of batches on which batch norm statistics are measured.

    They cover a 32nd of an epoch, limited to between 256 and 2,048 images and to at most one epoch. The batches are
    kept in memory, so fewer are used when the images are large."""
    wanted = min(max(images // 32, 256), 2048, 2048 * 224**2 / math.prod(image_size))
    return min(math.ceil(wanted / global_batch), images // global_batch)


def _exact(epochs: float) -> Fraction:
    """Returns `epochs` as an exact fraction, so that 0.29 of 100 images is 29. In floating point it is 28.999..."""
    return Fraction(epochs).limit_denominator(10**6) or Fraction(epochs)
