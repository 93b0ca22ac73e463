"""The learner: the network, task, optimizer and training state, which last as long as the process."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.compiling import compiled
from hvdtrain.engine.allreduce import Sums
from hvdtrain.engine.batch import Hyperparameters, MicroBatch
from hvdtrain.engine.buckets import Layout
from hvdtrain.engine.dropout import ScheduledDropout
from hvdtrain.engine.network import Network
from hvdtrain.engine.optimizers import Optimizer
from hvdtrain.engine.task import Task
from hvdtrain.models.tensors import check_fit

_COUNTERS = ("good_in_a_row", "skipped_in_a_row", "skipped", "updates", "backbone_updates")
MOVING = "moving_"  # prefix of the group that holds moving averages, when the main group holds measured statistics
_WARM = 2**40  # an update count so large that the weight average's warm-up is over
_DYNAMIC_RANGE = (1.0, 2.0**24)
_GROWTH_INTERVAL = 2000  # steps


@dataclass(frozen=True)
class LossScale:
    """Loss scaling for fp16."""

    initial: float = 1.0
    is_dynamic: bool = False

    def after(self, scale: tf.Tensor, good_steps: tf.Tensor) -> tf.Tensor:
        """Returns the next step's scale. `good_steps` counts the finite steps in a row, including this one."""
        if not self.is_dynamic:
            return scale
        factor = tf.where(good_steps == 0, 0.5, tf.where(good_steps % _GROWTH_INTERVAL == 0, 2.0, 1.0))
        return tf.clip_by_value(scale * factor, *_DYNAMIC_RANGE)


class Weights(NamedTuple):
    """A network's weights. Each segment has one flat variable of trainable weights and one of statistics."""

    trainable: list[tf.Variable]
    statistics: list[tf.Variable]

    @classmethod
    def of(cls, network: Network, tensors: Mapping[str, np.ndarray]) -> "Weights":
        shapes = {
            name: shape
            for segment in network.segments
            for name, shape in (segment.weights.shapes | segment.statistics.shapes).items()
        }
        check_fit({name: np.broadcast_to(0, shape) for name, shape in shapes.items()}, tensors, "the checkpoint")
        return cls(
            [_variable(segment.weights.pack(tensors)) for segment in network.segments],
            [_variable(segment.statistics.pack(tensors)) for segment in network.segments],
        )


class State:
    """Every tensor that training changes. All ranks hold the same values."""

    def __init__(
        self, network: Network, optimizer: Optimizer, scaling: LossScale, tensors: Mapping[str, np.ndarray]
    ) -> None:
        """`tensors` are a checkpoint's, or only the `model/` group for a new run."""

        def group(name: str) -> dict[str, np.ndarray]:
            return {key.split("/", 1)[1]: value for key, value in tensors.items() if key.startswith(f"{name}/")}

        def slot(name: str, layout: Layout) -> tf.Variable:
            return _variable(layout.pack(saved) if (saved := group(name)) else np.zeros(layout.size, np.float32))

        self._network = network
        self._is_dynamic = scaling.is_dynamic
        self.model = Weights.of(network, group("model") | group(f"{MOVING}model"))
        average = group("ema") | group(f"{MOVING}ema") or group("model")
        self.ema = Weights.of(network, average) if optimizer.ema is not None else None
        self.slots = {name: [slot(name, segment.weights) for segment in network.segments] for name in optimizer.slots}
        counters = group("counters")
        self.counters = {name: _variable(np.int64(counters.get(name, 0))) for name in _COUNTERS}
        # A checkpoint without the `averaged` counter had no EMA warm-up, and resumes without one.
        if self.ema is not None:
            self.counters["averaged"] = _variable(np.int64(counters.get("averaged", _WARM if group("ema") else 0)))
        scale = counters.get("dynamic_loss_scale", scaling.initial) if scaling.is_dynamic else scaling.initial
        self.loss_scale = _variable(np.float32(scale))
        self._assign = functools.cache(self._compile_assignment)

    @property
    def for_inference(self) -> Weights:
        """The weight average if there is one, and otherwise the model's weights."""
        return self.ema or self.model

    def read(self) -> tuple[Weights, tf.Tensor]:
        """Returns the model's weights and the loss scale as tensors."""
        return tf.nest.map_structure(tf.convert_to_tensor, (self.model, self.loss_scale))

    def set_statistics(self, group: str, flats: Sequence[tf.Tensor]) -> None:
        """Replaces batch norm's statistics in the group `model` or `ema`."""
        self._assign(group)([*getattr(self, group).trainable, *flats])

    @contextmanager
    def swapped_in(self, weights: Weights) -> Iterator[None]:
        """Makes the training step read `weights` inside the block."""
        before, _ = self.read()
        self._assign("model")(tf.nest.flatten(weights))
        try:
            yield
        finally:
            self._assign("model")(tf.nest.flatten(before))

    def variables(self) -> list[tf.Variable]:
        return list(tf.nest.flatten([self.counters, self.loss_scale, self.model, self.ema or [], self.slots]))

    def statistics(self) -> list[tf.Variable]:
        return [*self.model.statistics, *(self.ema.statistics if self.ema else [])]

    def snapshot(self, counters_only: bool = False) -> list[tuple[tf.Variable, np.ndarray]]:
        """Returns a copy of the state on the host, for `restore`."""
        variables = [*self.counters.values(), self.loss_scale] if counters_only else self.variables()
        return [(variable, variable.numpy()) for variable in variables]

    def restore(self, snapshot: list[tuple[tf.Variable, np.ndarray]]) -> None:
        for variable, value in snapshot:
            variable.assign(value)

    def _compile_assignment(self, group: str) -> Any:
        variables = tf.nest.flatten(getattr(self, group))

        def assign(values: Sequence[tf.Tensor]) -> None:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

        program = compiled(assign, f"set_{group}")
        return lambda values: program([tf.convert_to_tensor(value) for value in values])

    def copy_to_host(self) -> dict[str, np.ndarray]:
        """Returns every tensor by its name, so that a checkpoint does not depend on how the weights were bucketed."""
        segments = self._network.segments
        flats = [
            (name, segment.weights, flat)
            for name, own in self.slots.items()
            for segment, flat in zip(segments, own, strict=True)
        ]
        for name, weights in (("model", self.model), ("ema", self.ema)):
            for segment, trainable, statistics in zip(segments, *weights, strict=True) if weights else ():
                flats += [(name, segment.weights, trainable), (name, segment.statistics, statistics)]
        counters = self.counters | ({"dynamic_loss_scale": self.loss_scale} if self._is_dynamic else {})
        return {f"counters/{name}": np.array(counter.numpy()) for name, counter in counters.items()} | {
            f"{group}/{name}": tensor
            for group, layout, flat in flats
            for name, tensor in layout.unpack(flat.numpy()).items()
        }


@dataclass(frozen=True)
class Learner:
    network: Network
    state: State
    task: Task
    optimizer: Optimizer
    dropout: ScheduledDropout
    scaling: LossScale
    slices: int  # the number of slices in a global batch, however many ranks compute them
    mix_size: int  # the length of a micro-batch's `mix`
    xla: bool
    is_on_gpu: bool

    @functools.cached_property
    def metric_names(self) -> tuple[str, ...]:
        """The names of the task's metrics, found by tracing them."""
        outputs = tf.TensorSpec([None, self.network.output_size])
        traced = tf.function(self.task.metrics, autograph=False).get_concrete_function(outputs, self.micro_batch_spec())
        return tuple(traced.structured_outputs)

    def micro_batch_spec(self) -> MicroBatch:
        spec = self.network.spec
        return MicroBatch(
            inputs=tf.TensorSpec([None, *spec.input_shape], self.network.input_dtype),
            labels=tf.TensorSpec([None, *spec.target_shape], self.network.target_dtype),
            seed=tf.TensorSpec([], tf.int64),
            mix=tf.TensorSpec([self.mix_size]),
            hyperparameters=tf.TensorSpec([len(Hyperparameters._fields)]),
            rows=tf.TensorSpec([None], tf.int64),
        )

    def sums_spec(self, freeze_backbone: bool = False) -> Sums:
        segments = self.network.segments
        trained = segments[self.network.first_trained(freeze_backbone) :]
        metrics = 1 + len(self.metric_names) + sum(segment.statistics.size for segment in segments)
        return Sums([tf.TensorSpec([segment.weights.size]) for segment in trained], tf.TensorSpec([metrics]))

    def zero_sums(self) -> Sums:
        return tf.nest.map_structure(lambda spec: tf.zeros(spec.shape), self.sums_spec())


def _variable(value: np.ndarray | np.generic) -> tf.Variable:
    return tf.Variable(value, trainable=False)
