"""Predicts how long a run would take, from the measurements so far."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hvdtrain.strategy.plan import batches_to_measure
from hvdtrain.strategy.values import means_nothing
from hvdtrain.tuning.measurements import Measurement
from hvdtrain.tuning.recipe import Recipe
from hvdtrain.tuning.schedule import Stage

_GROWTH = 1.7  # step time grows with about this power of the image side; used until two sizes are measured
_FORWARD_SHARE = 1 / 3  # the forward pass's share of a step's time
_HEAD_STEP = 0.004  # the seconds of a step on kept features
_STEPS_A_CHECKPOINT = 1000
_MOST_EPOCHS = 5000


class Shape(NamedTuple):
    """The settings for which a training step is compiled."""

    size: int
    batch: int
    frozen: bool

    @classmethod
    def of(cls, stage: Stage, recipe: Recipe) -> "Shape":
        return cls(stage.size, recipe.batch, stage.frozen)


@dataclass
class Costs:
    """The measured times. The time of an unmeasured shape or evaluation is estimated from the measured ones."""

    start: Measurement
    compiles_each_shape: bool
    speeds: dict[Shape, Measurement] = field(default_factory=dict)
    evaluations: dict[int, Measurement] = field(default_factory=dict)  # by image size

    def speed(self, shape: Shape) -> Measurement:
        if shape in self.speeds:
            return self.speeds[shape]
        alike = {it: speed for it, speed in self.speeds.items() if it.frozen == shape.frozen}
        known, factor = (alike, 1) if alike else (self.speeds, _FORWARD_SHARE if shape.frozen else 1 / _FORWARD_SHARE)
        an_image = interpolate({it.size: speed.seconds / it.batch for it, speed in known.items()}, shape.size)
        seconds = factor * an_image * shape.batch
        compiling = max(speed.compile for speed in known.values())
        is_traced = alike and not self.compiles_each_shape
        return Measurement(seconds=seconds, first_epoch=seconds, compile=seconds if is_traced else compiling)

    def evaluation(self, size: int, recipe: Recipe) -> Measurement:
        if size in self.evaluations or not recipe.evaluates:
            return self.evaluations.get(size, Measurement())
        forward = self.speed(Shape(size, recipe.batch, True))
        seconds = forward.first_epoch * recipe.data.validation_images / recipe.global_batch
        return Measurement(seconds=seconds, compile=forward.compile / 2)

    def overhead(self, stages: Sequence[Stage], recipe: Recipe, evaluations: int = 1) -> float:
        """Returns the seconds that a run spends outside training steps: on setup, compiling, evaluating and saving."""
        shapes = [Shape.of(stage, recipe) for stage in stages]
        if self.compiles_each_shape:
            compiling = math.fsum(self.speed(shape).compile for shape in shapes)
        else:  # one graph handles all sizes, and its tracing time is in the first measurement
            compiling = math.fsum(self.speed(shape).seconds for shape in shapes[1:])
            for frozen in {shape.frozen for shape in shapes}:
                alike = [speed.compile for it, speed in self.speeds.items() if it.frozen == frozen]
                compiling += (alike or [self.speed(shapes[-1]).compile])[0]
        evaluation = self.evaluation(stages[-1].size, recipe)
        setup = self.start.setup + max(self.speed(shape).setup for shape in shapes) + evaluation.compile
        return setup + compiling + evaluations * self.evaluating_and_saving(stages[-1], recipe)

    def evaluating_and_saving(self, stage: Stage, recipe: Recipe) -> float:
        """Returns the seconds for one evaluation and one checkpoint, including measuring batch norm's statistics."""
        seconds = self.evaluation(stage.size, recipe).seconds + self.start.seconds
        if stage.frozen or not recipe.measures_batch_norm:
            return seconds
        batches = batches_to_measure(recipe.data.images, recipe.global_batch, (stage.size, stage.size))
        sets_of_weights = 1 if means_nothing(recipe.given.get("ema")) else 2
        return seconds + sets_of_weights * batches * self.speed(Shape.of(stage, recipe)).seconds

    def stepping(self, steps: Mapping[Stage, float], recipe: Recipe) -> float:
        """Returns the seconds that the training steps take.

        Each stage begins with an empty image cache, because a different image size is decoded at a different scale."""
        seconds = 0.0
        an_epoch = recipe.data.images // recipe.global_batch
        for stage, count in steps.items():
            speed = self.speed(Shape.of(stage, recipe))
            if stage.frozen and recipe.keeps_features and count > an_epoch:
                seconds += recipe.data.images / recipe.global_batch * speed.first_epoch + count * _HEAD_STEP
                continue
            seconds += min(count, an_epoch) * speed.first_epoch + max(0, count - an_epoch) * speed.seconds
        return seconds + sum(steps.values()) // _STEPS_A_CHECKPOINT * self.start.seconds

    def steps_in(self, seconds: float, stages: Sequence[Stage], recipe: Recipe, evaluations: int = 1) -> int:
        left = seconds - self.overhead(stages, recipe, evaluations)
        total = math.fsum(it.share for it in stages)
        counts = range(1, _MOST_EPOCHS * (recipe.data.images // recipe.global_batch) + 1)
        return bisect_right(
            counts, left, key=lambda count: self.stepping({it: count * it.share / total for it in stages}, recipe)
        )


def interpolate(measured: Mapping[int, float], size: int) -> float:
    """Estimates the time at `size` from the power law through the two nearest measured sizes."""
    nearest, *others = sorted(measured, key=lambda known: abs(math.log(known / size)))
    power = _GROWTH
    if others:
        power = math.log(measured[others[0]] / measured[nearest]) / math.log(others[0] / nearest)
    # Fixed costs flatten the curve at small sizes, so assume at least the default power beyond the largest measured
    # size.
    least = _GROWTH if size > max(measured) else 0
    return measured[nearest] * (size / nearest) ** min(max(power, least), 2.5)
