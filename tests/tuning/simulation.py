"""A made-up machine whose times are known, so that the tuner's decisions can be checked in milliseconds."""

import math
from dataclasses import dataclass, field

from hvdtrain.strategy.loading import table_from_values
from hvdtrain.strategy.plan import Plan
from hvdtrain.tuning.measurements import Measurement
from hvdtrain.tuning.recipe import Machine, Recipe
from hvdtrain.tuning.survey import Survey
from hvdtrain.tuning.tuner import Request, Tuner

CPU = Machine(1, False, False, "1 CPU core(s)")
GPU = Machine(8, True, False, "a GPU")


def survey(images=50_000, side=32, imbalance=1.0, validation_images=2000, is_multi_label=False):
    return Survey({str(side): side}, images, 10, imbalance, validation_images, "fingerprint", is_multi_label)


@dataclass
class Simulation:
    data: Survey
    pixels_a_second: float = 2e6  # of a rank
    fixed_seconds: float = 0.001  # of a step
    compile_seconds: float = 0  # for each shape
    start_seconds: float = 3
    best_rate: float = 0.2
    diverges_from: float = math.inf
    clock: float = 0
    compiled: set = field(default_factory=set)

    def start(self):
        self.clock += self.start_seconds
        return Measurement(setup=self.start_seconds)

    def speed(self, values, seconds):
        phase = self._plan(values).phases[0].settings
        compiling = self._compile(self._shape(phase))
        a_step = self._a_step(phase)
        self.clock += max(seconds, 2 * a_step)
        return Measurement(compile=compiling, seconds=a_step, first_epoch=a_step)

    def evaluation(self, values, seconds):
        whole = self._an_evaluation(self._plan(values))
        self.clock += min(seconds, whole) + self.compile_seconds / 2
        return Measurement(compile=self.compile_seconds / 2, seconds=whole)

    def trial(self, values):
        plan = self._plan(values)
        self.clock += self._stepping(plan)
        rate = max(max(it.settings.lr) for it in plan.phases if not it.settings.freeze_backbone)
        return Measurement(loss=None if rate >= self.diverges_from else 1 + math.log(rate / self.best_rate) ** 2)

    def seconds_of_run(self, values):
        plan = self._plan(values)
        shapes = len({self._shape(it.settings) for it in plan.phases}) + 0.5 * plan.table.eval.enabled
        last = plan.phases[-1]
        has_norms = not (last.settings.freeze_backbone or plan.table.model.startswith("vit"))
        measuring = has_norms * last.batches_to_measure * self._a_step(last.settings)
        evaluating = plan.evaluation_count() * (self._an_evaluation(plan) + measuring)
        return self.start_seconds + shapes * self.compile_seconds + self._stepping(plan) + evaluating

    def tune(self, budget, machine=CPU, given=None, native_size=224, is_student=False, **request):
        recipe = Recipe({"model": "resnet8"} | (given or {}), self.data, machine, native_size, is_student=is_student)
        answers = {}

        def recall(question, measure):
            if repr(question) not in answers:
                began = self.clock
                answers[repr(question)] = measure().model_copy(update={"cost": self.clock - began})
            return answers[repr(question)]

        return Tuner(recipe, Request(budget, **request), self, recall, lambda message: None).run()

    def _plan(self, values):
        return Plan(table_from_values(values), self.data.images)

    def _shape(self, phase):
        return phase.image_size, phase.batch_size, phase.freeze_backbone

    def _compile(self, shape):
        seconds = 0 if shape in self.compiled else self.compile_seconds
        self.compiled.add(shape)
        self.clock += seconds
        return seconds

    def _a_step(self, phase):
        computing = phase.batch_size * math.prod(phase.image_size) / self.pixels_a_second
        return self.fixed_seconds + computing / (3 if phase.freeze_backbone else 1)

    def _stepping(self, plan):
        def seconds(phase):
            steps = phase.end_step - phase.start_step
            an_epoch = phase.images / phase.global_batch
            if phase.settings.freeze_backbone and not phase.settings.augments and steps > an_epoch:
                return an_epoch * self._a_step(phase.settings) + steps * self.fixed_seconds
            return steps * self._a_step(phase.settings)

        return sum(map(seconds, plan.phases))

    def _an_evaluation(self, plan):
        pixels = self.data.validation_images * math.prod(plan.table.eval.image_size)
        return pixels / self.pixels_a_second / 3 / plan.table.ranks
