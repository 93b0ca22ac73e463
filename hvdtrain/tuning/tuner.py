"""Turns a time budget into a table, one decision at a time. Every decision uses measurements that all ranks share."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.strategy.loading import table_from_values
from hvdtrain.strategy.plan import Plan
from hvdtrain.terminal import duration
from hvdtrain.tuning.costs import Costs, Shape
from hvdtrain.tuning.measurements import Lab, Measurement, Values
from hvdtrain.tuning.rates import choose_rate, search_rate
from hvdtrain.tuning.recipe import Recipe
from hvdtrain.tuning.schedule import Stage, significant
from hvdtrain.tuning.sizes import ladder, last_size, stages_up_to

_AIM = 0.97  # the share of the budget that the run aims to use
_SLOWDOWN = 1.15  # a run that is this much slower than its few timed steps still ends under a ceiling
_FEWEST_STEPS = 10
_ROUNDS = 3
_WORTHWHILE_SPEED_UP = 1.15
_EVALUATION_SHARE = 0.02  # the share of the run's time for evaluations
_SPARE_EVALUATION_SHARE = 0.25  # the same share, for a run that has budget to spare
_TRIAL_STEPS = 50  # the minimum length of a trial; shorter trials are uninformative
_BACKBONE_STEPS = 30  # with fewer steps than this, only the head is fine-tuned

# Returns the logged measurement for a question, or takes the measurement with the given function if there is none.
Recall = Callable[[object, Callable[[], Measurement]], Measurement]


@dataclass(frozen=True)
class Request:
    budget: float
    sizes: Sequence[int] = ()
    batch: int | None = None
    rate: float | None = None
    is_ceiling: bool = False  # the budget also covers tuning, and the run may use less than all of it

    @property
    def allowance(self) -> float:
        """The seconds available for measuring. A little time is reserved for starting and exiting Python."""
        return self.budget / 10 if self.is_ceiling else 0.19 * self.budget - 1.5

    @property
    def run_share(self) -> float:
        """About the share of the budget that is left for training."""
        return 0.8 if self.is_ceiling else 0.9


@dataclass
class Tuned:
    values: Values
    recipe: Recipe
    stages: list[Stage]
    costs: Costs
    steps: int
    seconds: float  # predicted
    spent: float
    rate: float
    trials: dict[float, float | None] = field(default_factory=dict)
    trial_steps: int = 0
    why_fixed: str | None = None


def first_table(recipe: Recipe, request: Request) -> Values:
    """Returns the table to build the model for. That model can run every table that the tuner will try."""
    sizes = sorted({*request.sizes}) or ladder(recipe)
    recipe = replace(recipe, batch=min(request.batch or 1, recipe.data.images // recipe.slices))
    stages = [Stage(sizes[0], 1, recipe.is_finetuning), Stage(sizes[-1])]
    return recipe.values(stages, 2, recipe.usual_rate)


class Tuner:
    def __init__(self, recipe: Recipe, request: Request, lab: Lab, recall: Recall, tell: Callable[[str], None]) -> None:
        self._recipe = recipe
        self._request = request
        self._lab = lab
        self._recall = recall
        self._tell = tell
        self._sizes = sorted({*request.sizes}) or ladder(recipe)
        self._spent = 0.0
        self._asked = set[str]()
        self._timed: Counter[Shape] = Counter()  # the milliseconds for which each shape has been timed
        self._why_fixed: str | None = None
        if request.batch and request.batch * recipe.slices > recipe.data.images:
            raise InputError(
                f"--batch_size {request.batch} on {recipe.slices} rank(s) is more than the {recipe.data.images:,} "
                "training images. Lower it, or leave it out."
            )

    def run(self) -> Tuned:
        compiles = self._recipe.given.get("xla", self._recipe.machine.is_gpu) is True
        self._costs = Costs(self._ask("start", self._lab.start), compiles)
        stages = self._choose_stages(self._choose_last_size())
        self._time_evaluation(stages[-1].size)
        rate, trials, trial_steps = self._find_rate(stages)
        self._time_again(stages)
        return replace(self._write(stages, rate), trials=trials, trial_steps=trial_steps)

    def _choose_last_size(self) -> int:
        """Chooses the final image size, which also sets the batch size and augmentation.

        If each shape needs compiling, there may be time to measure only one size, so the search starts with the size
        most likely to be kept. Otherwise it starts with the cheapest size."""
        size = self._sizes[-1 if self._costs.compiles_each_shape else 0]
        self._recipe = replace(self._recipe, batch=self._request.batch or self._recipe.batch_for(0, size))
        self._time(Stage(size, frozen=self._recipe.is_finetuning))
        if self._recipe.patch and self._recipe.keeps_features and (largest := self._largest_size_for_features()):
            return largest
        if self._recipe.is_finetuning and self._steps(self._stages_up_to(self._sizes[0])) < _BACKBONE_STEPS:
            self._recipe = replace(self._recipe, has_time_for_backbone=False)
        for _ in range(_ROUNDS):
            wanted = last_size(self._sizes, self._recipe, self._samples_at)
            samples = max(1, self._samples_at(wanted))
            recipe = replace(self._recipe, batch=self._request.batch or self._recipe.batch_for(samples, wanted))
            last = self._stages_up_to(wanted)[-1]
            shape = Shape.of(last, recipe)
            is_first_of_its_kind = all(it.frozen != last.frozen for it in self._costs.speeds)
            if shape not in self._costs.speeds and not is_first_of_its_kind and not self._affords(shape):
                break
            size = wanted
            self._recipe = replace(recipe, epochs=significant(samples / recipe.data.images))
            if shape in self._costs.speeds:
                break
            self._time(last)
        if self._recipe.uses_randaugment:  # the timings so far may not have included RandAugment
            self._timed.clear()
            self._time(Stage(size))
        return size

    def _largest_size_for_features(self) -> int | None:
        """Returns the largest size at which there is time to train the head on kept features, if there is one.

        A pretrained ViT gains more from pixels than from training its backbone, which gets the time that is left."""

        def seconds(size: int) -> float:
            head = Stage(size, frozen=True)
            stepping = self._costs.stepping({head: self._recipe.head_steps}, self._recipe)
            return self._costs.overhead([head], self._recipe) + stepping

        for _ in range(_ROUNDS):
            to_come = max(0, self._left) if self._request.is_ceiling else 0  # measuring may yet take this from the run
            if not (fitting := [it for it in self._sizes if seconds(it) < self._run_seconds - to_come]):
                return None
            size = fitting[-1]
            if Shape.of(Stage(size, frozen=True), self._recipe) in self._costs.speeds:
                break
            self._time(Stage(size, frozen=True))
        backbone = self._costs.stepping({Stage(size): _BACKBONE_STEPS}, self._recipe)
        self._recipe = replace(self._recipe, has_time_for_backbone=seconds(size) + backbone < self._run_seconds)
        if self._recipe.trains_backbone:
            self._time(Stage(size))
        return size

    def _with_steps_for_head(self, head: Stage, backbone: Stage) -> list[Stage]:
        """Gives the head all the steps that it can use, if kept features make them cheap enough."""
        recipe = self._recipe
        seconds = self._costs.stepping({head: recipe.head_steps}, recipe)
        if not recipe.keeps_features or seconds > self._run_seconds * (0.9 if recipe.patch else 0.3):
            return [head, backbone]
        rest = min(self._steps([backbone], self._run_seconds - seconds), recipe.useful_steps - recipe.head_steps)
        share = recipe.head_steps / (recipe.head_steps + max(rest, 1))
        return [head._replace(share=share), backbone._replace(share=1 - share)]

    def _choose_stages(self, size: int) -> list[Stage]:
        """Chooses the stages. A smaller image size is used only if it saves more time than compiling for it costs."""
        *earlier, last = self._stages_up_to(size)
        stages = [last]
        costs = self._costs
        if self._recipe.is_finetuning:
            self._why_fixed = "pretrained weights have already learned what small images would teach"
            if earlier and Shape.of(earlier[0], self._recipe) not in costs.speeds:
                self._time(earlier[0])
            return self._with_steps_for_head(earlier[0], last) if earlier else [last]
        self._why_fixed = "no smaller size is a candidate" if self._request.sizes else "the model needs all its pixels"
        for stage in reversed(earlier):
            shape = Shape.of(stage, self._recipe)
            without = [stages[0]._replace(share=stages[0].share + stage.share), *stages[1:]]
            if not self._timed[shape] and not self._affords(shape):
                self._why_fixed = "the budget is too short to compile and time another"
                stages = without
                continue
            if not self._timed[shape]:
                self._time(stage)
            speed_up = costs.speed(shape._replace(size=stages[0].size)).seconds / costs.speed(shape).seconds
            if speed_up < _WORTHWHILE_SPEED_UP:
                self._why_fixed = f"{stage.size} px runs at only {speed_up:.2f} times the speed"
                stages = without
            elif self._steps([stage, *stages]) < min(1.03 * self._steps(without), self._steps(without, math.inf)):
                self._why_fixed = f"compiling for {stage.size} px would cost what it saves"
                stages = without
            else:
                stages = [stage, *stages]
        self._why_fixed = self._why_fixed if len(stages) == 1 else None
        return stages

    def _time_evaluation(self, size: int) -> None:
        guess = self._costs.evaluation(size, self._recipe)
        seconds = self._glance
        if self._recipe.evaluates and guess.compile + min(guess.seconds, seconds) < self._left:
            values = self._probe(Stage(size, frozen=not self._recipe.trains_backbone))
            self._costs.evaluations[size] = found = self._ask(
                ["evaluation", values], lambda: self._lab.evaluation(values, seconds)
            )
            self._report(f"evaluating at {size} px takes {found.seconds:.1f} s")

    def _find_rate(self, stages: list[Stage]) -> tuple[float, dict[float, float | None], int]:
        """Returns the peak learning rate, the loss of each trial, and the number of steps in a trial.

        A trial is a shortened run at the cheapest image size. It is scored by its final training loss, which is
        meaningful only before the model has memorised the images. The validation images are never used."""
        recipe = self._recipe
        steps = self._steps(stages)
        if self._request.rate or not recipe.trains_backbone:
            return self._request.rate or recipe.head_rate, {}, 0
        if recipe.is_finetuning or (recipe.is_fastnet and recipe.optimizer == "muon"):
            return recipe.usual_rate, {}, 0  # these learn almost equally well over a wide range of rates
        small = [stages[0]._replace(share=1)]
        a_step = self._costs.stepping({stage: stage.share for stage in small}, recipe)
        setup = max(self._costs.speed(Shape.of(stage, recipe)).setup for stage in small)
        longest = min(steps // 16, 5 * (recipe.data.images // recipe.global_batch))
        seconds = (self._left - self._second_look) / 1.15
        count = min(max(int(seconds / (max(longest, 1) * a_step + setup)), 3), 6)
        length = min(longest, int((seconds / count - setup) / a_step))
        if length < _TRIAL_STEPS:
            return recipe.usual_rate, {}, 0

        def loss_at(rate: float) -> float | None:
            values = recipe.values(small, length, rate)
            loss = self._ask(["trial", values], lambda: self._lab.trial(values)).loss
            self._report(f"{length:,} steps at rate {rate:g}: " + ("diverged" if loss is None else f"loss {loss:.3f}"))
            return loss

        trials = search_rate(loss_at, recipe.usual_rate, count)
        return choose_rate(trials, recipe.usual_rate, length / steps), trials, length

    def _time_again(self, stages: list[Stage]) -> None:
        """Times the chosen stages again, because the run's length depends on these few timings and speeds drift."""
        if self._steps(stages) < self._steps(stages, 0.7 * self._run_seconds) + 1:
            return  # the run ends well within its budget
        speeds = [self._costs.speed(Shape.of(stage, self._recipe)) for stage in stages]
        weights = [stage.share * speed.seconds for stage, speed in zip(stages, speeds, strict=True)]
        seconds = min(self._left - sum(speed.setup for speed in speeds), 3 * self._second_look) / 1.2
        for stage, speed, weight in zip(stages, speeds, weights, strict=True):
            if (own := seconds * weight / sum(weights)) > 8 * speed.first_epoch:
                self._time(stage, own)

    def _write(self, stages: list[Stage], rate: float) -> Tuned:
        recipe = self._recipe
        costs = self._costs
        if (steps := self._steps(stages)) < _FEWEST_STEPS:
            enough = costs.overhead(stages, recipe) + costs.stepping({stages[-1]: 10 * _FEWEST_STEPS}, recipe)
            enough += self._spent if self._request.is_ceiling else 0
            raise InputError(
                f"--budget {self._request.budget:g}s is too short: starting, compiling and evaluating leave time for "
                f"{steps} steps. Give at least --budget {math.ceil(enough / 10) * 10}s, or a smaller model."
            )
        an_epoch = recipe.data.images // recipe.global_batch
        every = 0.0
        evaluations = 1
        a_look = costs.evaluating_and_saving(stages[-1], recipe)
        stepping = costs.stepping({stage: stage.share * steps for stage in stages}, recipe)
        spare = self._run_seconds - costs.overhead(stages, recipe) - stepping
        for_looks = max(_EVALUATION_SHARE * stepping, min(spare, _SPARE_EVALUATION_SHARE * stepping))
        if recipe.evaluates and (affordable := min(20, int(for_looks / a_look))) > 1:
            periods = (digit * 10.0**power for power in itertools.count(-1) for digit in (1, 2, 5))
            every = next(period for period in periods if steps / an_epoch / period <= affordable)
        for _ in range(2):  # the number of evaluations and the number of steps depend on each other
            steps = max(_FEWEST_STEPS, self._steps(stages, evaluations=evaluations))
            values = recipe.values(stages, steps, rate, every)
            plan = Plan(table_from_values(values), recipe.data.images)
            evaluations = max(1, plan.evaluation_count())
        counts: Counter[Stage] = Counter()
        for phase in plan.phases:
            stage = Stage(phase.settings.image_size[0], frozen=phase.settings.freeze_backbone)
            counts[stage] += phase.end_step - phase.start_step
        seconds = costs.overhead(stages, recipe, evaluations) + costs.stepping(counts, recipe)
        return Tuned(
            values, recipe, stages, costs, plan.total_steps, seconds, self._spent, rate, why_fixed=self._why_fixed
        )

    @property
    def _left(self) -> float:
        return self._request.allowance - self._spent

    @property
    def _glance(self) -> float:
        """The seconds to spend on the first timing of a shape."""
        return min(self._request.budget / 60, 3)

    @property
    def _second_look(self) -> float:
        return min(self._request.budget / 20, 20)

    @property
    def _run_seconds(self) -> float:
        budget = self._request.budget
        return (budget - self._spent) / _SLOWDOWN if self._request.is_ceiling else _AIM * budget

    def _steps(self, stages: Sequence[Stage], seconds: float | None = None, evaluations: int = 1) -> int:
        steps = self._costs.steps_in(seconds or self._run_seconds, stages, self._recipe, evaluations)
        return min(steps, self._recipe.useful_steps) if self._request.is_ceiling else steps

    def _samples_at(self, size: int) -> int:
        """Returns how many samples fit in the budget at this final size, even if the run would not need them all."""
        return (
            self._costs.steps_in(self._run_seconds, self._stages_up_to(size), self._recipe) * self._recipe.global_batch
        )

    def _stages_up_to(self, size: int) -> list[Stage]:
        return stages_up_to(size, self._sizes, self._recipe)

    def _affords(self, shape: Shape) -> bool:
        guess = self._costs.speed(shape)
        return guess.compile + max(self._glance, 6 * guess.seconds) < self._left

    def _probe(self, stage: Stage) -> Values:
        """Returns a table for timing a stage. It is long enough that no image repeats, unless the data set is small."""
        recipe = self._recipe
        return recipe.values([stage], min(2000, recipe.data.images // recipe.global_batch), recipe.usual_rate / 10)

    def _time(self, stage: Stage, seconds: float | None = None) -> None:
        values = self._probe(stage)
        shape = Shape.of(stage, self._recipe)
        seconds = seconds or self._glance
        found = self._ask(["speed", values, seconds], lambda: self._lab.speed(values, seconds))
        speed = self._recipe.global_batch / found.seconds
        what = f"{stage.size} px, batch {shape.batch}{', head alone' if stage.frozen else ''}"
        self._report(f"{what}: {speed:,.0f} images/s, {found.memory / 1e9:.1f} GB")
        self._timed[shape] += (weight := math.ceil(1000 * seconds))
        if earlier := self._costs.speeds.get(shape):
            share = weight / self._timed[shape]
            keys = ("seconds", "first_epoch")
            means: dict[str, Any] = {it: share * getattr(found, it) + (1 - share) * getattr(earlier, it) for it in keys}
            found = earlier.model_copy(update=means)
        self._costs.speeds[shape] = found

    def _ask(self, question: object, measure: Callable[[], Measurement]) -> Measurement:
        answer = self._recall(question, measure)
        if repr(question) not in self._asked:
            self._asked.add(repr(question))
            self._spent += answer.cost
        return answer

    def _report(self, finding: str) -> None:
        self._tell(f"  {duration(self._spent)}  {finding}")
