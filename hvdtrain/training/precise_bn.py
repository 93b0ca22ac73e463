"""Measures batch norm's statistics for the weights that are scored and saved.

Moving averages describe the weights of earlier steps, so a short or fast run can score at chance with a model that has
learned, and nothing makes them fit a weight average. This is "precise BN": Wu and Johnson, "Rethinking 'Batch' in
BatchNorm". It runs the training step's own program on the latest batches, so no model is compiled and no image read.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.compiling import compiled
from hvdtrain.engine.buckets import Layout
from hvdtrain.engine.state import MOVING, Weights
from hvdtrain.input.training_batches import Batch
from hvdtrain.models.tensors import named_variables, walk
from hvdtrain.strategy.plan import PlannedPhase, PlannedStep

if TYPE_CHECKING:
    from hvdtrain.engine.engine import Engine


class BatchNormStatistics:
    """They follow from the weights and the step, and measuring changes no state. So a run does not depend on when it
    was evaluated, saved or resumed."""

    def __init__(self, engine: "Engine", model: keras.Model, tensors: Mapping[str, np.ndarray]) -> None:
        """`tensors` are those that the engine's state began with."""
        self._engine = engine
        self._momenta = _momenta(model) if engine.job.table.bn_statistics == "measured" else {}
        self._layout = Layout(
            {name: shape for it in engine.network.parts for name, shape in it.statistics.shapes.items()}
        )
        groups = {"model": engine.state.model, "ema": engine.state.ema}
        self._weights = {group: weights for group, weights in groups.items() if weights}
        self._measured = {
            group: {name: tensors.get(f"{group}/{name}", tensors[f"model/{name}"]) for name in self._momenta}
            for group in self._weights
        }
        self._set_model = _setter(engine.state.model, "set_model")
        self._set_statistics = {
            group: _setter(it.statistics, f"set_{group}_norms") for group, it in self._weights.items()
        }
        self._latest_batches: deque[Batch] = deque()
        self._unmeasured: PlannedStep | None = None  # the latest step, until its weights have been measured

    def batches_kept(self, phase: PlannedPhase) -> int:
        """Returns how many of the phase's batches stay on the device for measuring."""
        parts = self._engine.network.parts
        trained = parts[-1:] if phase.settings.freeze_backbone else parts
        is_needed = any(name in self._momenta for part in trained for name in part.statistics.shapes)
        return phase.batches_to_measure if is_needed else 0

    def before_step(self, at: PlannedStep, batch: Batch) -> None:
        """Keeps the batch for measuring. A backbone that freezes at this step gets its measured statistics, since
        from now on training uses them."""
        if not self._momenta:
            return
        begins_phase = at.step == at.phase.start_step
        if begins_phase and at.step and at.phase.settings.freeze_backbone:
            for group, set_statistics in self._set_statistics.items():
                set_statistics(self.weights(group).statistics)
        if begins_phase or self._latest_batches.maxlen is None:  # or it is the first step since resuming
            self._latest_batches = deque(maxlen=self.batches_kept(at.phase))
        self._latest_batches.append(batch)
        self._unmeasured = at

    def weights(self, group: str) -> Weights:
        """Returns the weights of `model` or `ema` with their measured statistics. All ranks must call it."""
        weights = self._weights[group]
        if not self._momenta:
            return weights
        self._measure_if_stale()
        named = self._named(weights.statistics) | self._measured[group]
        return Weights(weights.trainable, self._flats(named))

    def checkpoint_tensors(self) -> dict[str, np.ndarray]:
        """Returns the state, in which `model/` and `ema/` have the measured statistics. The moving averages lie beside
        them, for resuming. All ranks must call it."""
        self._measure_if_stale()
        tensors = self._engine.state.copy_to_host()
        measured = {f"{group}/{name}": it for group, own in self._measured.items() for name, it in own.items()}
        return tensors | measured | {MOVING + key: tensors[key] for key in measured}

    def _measure_if_stale(self) -> None:
        if (at := self._unmeasured) is None:
            return
        steps = range(max(at.phase.start_step, at.step + 1 - self.batches_kept(at.phase)), at.step + 1)
        if missing := steps[: len(steps) - len(self._latest_batches)]:  # they ran before the run was resumed
            with closing(self._engine.batches(missing)) as batches:
                self._latest_batches.extendleft(reversed([next(batches) for _ in missing]))
        for group, weights in self._weights.items():
            with self._trying(weights):
                self._measured[group] = self._measure(at.phase)
        self._unmeasured = None

    def _measure(self, phase: PlannedPhase) -> dict[str, np.ndarray]:
        """Returns the mean of the batches' statistics. A step reports (1 - momentum) x (a batch's statistics - the
        stored ones), so storing the mean so far gives the next term of a running mean. A frozen layer reports zero."""
        engine, layout = self._engine, self._layout
        mean = layout.pack(self._named(engine.state.model.statistics))
        gain_of = {name: 1 / (1 - momentum) for name, momentum in self._momenta.items()}
        gains = np.repeat([gain_of.get(name, 0) for name in layout.shapes], layout.sizes)
        overlap = engine.execution.phases[phase.index].overlap
        count = 0
        for batch in self._latest_batches:
            sums = engine.step.local_sums(phase.settings, engine.micro_batches(phase), batch, overlap)
            movement = engine.cluster.total(sums.tally.numpy()[-layout.size :]) / engine.job.plan.slices
            if np.isfinite(movement).all():  # training skips a batch that overflows, too
                count += 1
                mean = (mean + gains * movement / count).astype(np.float32)
                self._set_statistics["model"](self._flats(layout.unpack(mean)))
            engine.cluster.pulse.tick()
        named = layout.unpack(mean)
        return {name: named[name].clip(0) if name.endswith("variance") else named[name] for name in self._momenta}

    @contextmanager
    def _trying(self, weights: Weights) -> Iterator[None]:
        """Puts `weights` in the variables that the training step reads, and then restores those."""
        before = tf.nest.map_structure(tf.convert_to_tensor, self._engine.state.model)
        self._set_model(tf.nest.map_structure(tf.convert_to_tensor, weights))
        try:
            yield
        finally:
            self._set_model(before)

    def _named(self, flats: Sequence[tf.Variable]) -> dict[str, np.ndarray]:
        return self._layout.unpack(np.concatenate([flat.numpy() for flat in flats]))

    def _flats(self, named: Mapping[str, np.ndarray]) -> list[tf.Tensor]:
        return [tf.identity(part.statistics.pack(named)) for part in self._engine.network.parts]


def _momenta(model: keras.Model) -> dict[str, float]:
    """Returns the momentum of each batch-norm statistic that can move, by the statistic's name."""
    names = {id(variable): name for name, variable in named_variables(model).items()}
    return {
        names[id(statistic)]: layer.momentum
        for _, layer in walk(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.built and layer.momentum < 1
        for statistic in (layer.moving_mean, layer.moving_variance)
    }


def _setter(variables: Sequence[object], name: str) -> Callable[[Sequence[object]], None]:
    """Returns a compiled function that assigns tensors, nested as the variables are, to them."""

    def assign(values: Sequence[object]) -> None:
        tf.nest.map_structure(lambda variable, value: variable.assign(value), variables, values)

    return compiled(assign, name)
