"""Every tensor that training changes. All ranks hold the same."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.engine.buckets import Layout
from hvdtrain.engine.loss_scale import LossScale
from hvdtrain.engine.network import Network
from hvdtrain.engine.optimizers import OPTIMIZERS
from hvdtrain.models.tensors import check_fit
from hvdtrain.strategy.table import Table

_COUNTERS = ("good_in_a_row", "skipped_in_a_row", "skipped", "updates", "backbone_updates")
MOVING = "moving_"  # before a group's name: its moving averages, where the group has measured statistics
_WARM = 2**40  # updates


class Weights(NamedTuple):
    """A flat variable of each kind for each part of the network."""

    trainable: list[tf.Variable]
    statistics: list[tf.Variable]

    @classmethod
    def of(cls, network: Network, tensors: Mapping[str, np.ndarray]) -> "Weights":
        shapes = {
            name: shape
            for part in network.parts
            for name, shape in (part.weights.shapes | part.statistics.shapes).items()
        }
        check_fit({name: np.broadcast_to(0, shape) for name, shape in shapes.items()}, tensors, "the checkpoint")
        return cls(
            [_variable(part.weights.pack(tensors)) for part in network.parts],
            [_variable(part.statistics.pack(tensors)) for part in network.parts],
        )


class State:
    def __init__(self, network: Network, table: Table, scaling: LossScale, tensors: Mapping[str, np.ndarray]) -> None:
        """`tensors` are a checkpoint's, or only the `model/` group for a new run."""

        def group(name: str) -> dict[str, np.ndarray]:
            return {key.split("/", 1)[1]: value for key, value in tensors.items() if key.startswith(f"{name}/")}

        def slot(name: str, layout: Layout) -> tf.Variable:
            return _variable(layout.pack(saved) if (saved := group(name)) else np.zeros(layout.size, np.float32))

        self._network, self._is_dynamic = network, scaling.is_dynamic
        self.model = Weights.of(network, group("model") | group(f"{MOVING}model"))
        average = group("ema") | group(f"{MOVING}ema") or group("model")
        self.ema = Weights.of(network, average) if table.ema is not None else None
        self.slots = {
            name: [slot(name, part.weights) for part in network.parts] for name in OPTIMIZERS[table.optimizer].slots
        }
        counters = group("counters")
        self.counters = {name: _variable(np.int64(counters.get(name, 0))) for name in _COUNTERS}
        if self.ema is not None:  # a run that was stored before averages warmed up goes on as it began
            self.counters["averaged"] = _variable(np.int64(counters.get("averaged", _WARM if group("ema") else 0)))
        scale = counters.get("dynamic_loss_scale", scaling.initial) if scaling.is_dynamic else scaling.initial
        self.loss_scale = _variable(np.float32(scale))

    @contextmanager
    def counters_kept(self) -> Iterator[None]:
        before = [(variable, variable.numpy()) for variable in (*self.counters.values(), self.loss_scale)]
        try:
            yield
        finally:
            for variable, value in before:
                variable.assign(value)

    def copy_to_host(self) -> dict[str, np.ndarray]:
        """Under stable names, so that a checkpoint does not depend on how the weights were bucketed."""
        parts = self._network.parts
        flats = [
            (name, part.weights, flat)
            for name, own in self.slots.items()
            for part, flat in zip(parts, own, strict=True)
        ]
        for name, weights in (("model", self.model), ("ema", self.ema)):
            for part, trainable, statistics in zip(parts, *weights, strict=True) if weights else ():
                flats += [(name, part.weights, trainable), (name, part.statistics, statistics)]
        counters = self.counters | ({"dynamic_loss_scale": self.loss_scale} if self._is_dynamic else {})
        return {f"counters/{name}": np.array(counter.numpy()) for name, counter in counters.items()} | {
            f"{group}/{name}": tensor
            for group, layout, flat in flats
            for name, tensor in layout.unpack(flat.numpy()).items()
        }


def _variable(value: np.ndarray | np.generic) -> tf.Variable:
    return tf.Variable(value, trainable=False)
