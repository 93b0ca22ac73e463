"""One training step: this rank's pieces, one allreduce a bucket, one update."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.input.mixing import Mix, draw_mix
from hvdtrain.input.randomness import Stream, key
from hvdtrain.input.reading import Batch
from hvdtrain.strategy.pieces import Piece
from hvdtrain.strategy.plan import PlannedStep
from hvdtrain.strategy.table import Table
from hvdtrain.training.gradients import Gradients, PieceInput, Sums
from hvdtrain.training.loss_scale import LossScale
from hvdtrain.training.network import Network
from hvdtrain.training.state import State
from hvdtrain.training.update import decay_term, update


class Votes(NamedTuple):
    """Wishes that any one rank may have and all must act on at the same step. They travel with the gradients."""

    stop: bool = False
    save: bool = False


class Step:
    def __init__(
        self, network: Network, state: State, table: Table, scaling: LossScale, cluster: Cluster, xla: bool
    ) -> None:
        self._network, self._table, self._xla = network, table, xla
        self._gradients = {
            frozen: Gradients(network, state, table, cluster, xla, frozen)
            for frozen in {phase.freeze_backbone for phase in table.phases}
        }
        self.graphs: dict[tuple[Any, ...], Any] = {}
        # Elementwise work on a few large vectors is what XLA is good at, on a CPU too.
        self._update = tf.function(
            lambda sums, rates: update(network, state, table, scaling, sums, rates), jit_compile=True, autograph=False
        )
        decay = 0.0 if table.optimizer == "adamw" else table.weight_decay  # decoupled decay is no part of any loss
        self.decay_term = tf.function(lambda: decay_term(network, state, decay), autograph=False)
        self._on_host = functools.lru_cache(maxsize=None)(_on_host)
        with tf.device("/CPU:0"):
            self._arrivals = tf.Variable(0, dtype=tf.int64, trainable=False)
        cluster.pulse.arrivals_in_graph = lambda: int(self._arrivals.numpy())

    def run(self, at: PlannedStep, pieces: Sequence[Piece], batch: Batch, votes: Votes) -> tuple[tf.Tensor, Votes]:
        """Returns the loss, top-1 and top-5, still on the device, and what any rank has voted for."""
        sums, counted = self.sum_gradients(at, pieces, batch, votes, reduce=True)
        return self.apply(at, sums), Votes(*(counted.numpy() > 0).tolist())

    def apply(self, at: PlannedStep, sums: Sums) -> tf.Tensor:
        return self._update(sums, tf.constant([at.lr, at.momentum], tf.float32))

    def sum_gradients(
        self, at: PlannedStep, pieces: Sequence[Piece], batch: Batch, votes: Votes, reduce: bool
    ) -> tuple[Sums, tf.Tensor]:
        """Changes no state. Without `reduce`, it needs no other rank."""
        frozen, accumulates = at.phase.settings.freeze_backbone, len(pieces) > 1
        sums, start = self._gradients[frozen].zeros() if accumulates else None, 0
        for piece in pieces:
            own = [tensor[start : start + piece.size] if accumulates else tensor for tensor in batch[:2]]
            start += piece.size
            flags = self._on_host(reduce and piece is pieces[-1]), self._on_host(tuple(map(float, votes)))
            graph = self._graph(frozen, accumulates, own[0])
            sums, counted = graph(self._piece_input(at, piece, *own), sums, *flags)
        assert sums is not None
        return sums, counted

    def _piece_input(self, at: PlannedStep, piece: Piece, inputs: tf.Tensor, labels: tf.Tensor) -> PieceInput:
        seed = np.int32(key(self._table.seed, Stream.MODEL, at.step, piece.offset) >> np.uint64(33))
        mix = draw_mix(at.phase.settings, key(self._table.seed, Stream.MIX, at.step, piece.offset))
        numbers = seed, np.array(mix, np.float32), np.float32(at.phase.settings.batch_size)
        return PieceInput(inputs, labels, *map(tf.convert_to_tensor, numbers))

    def _graph(self, frozen: bool, accumulates: bool, inputs: tf.Tensor) -> Any:
        """XLA needs a graph for each shape. Without it, one graph serves every phase."""
        shape = tuple(inputs.shape) if self._xla else (None, *self._network.spec.input_shape)
        if (frozen, accumulates, shape) not in self.graphs:
            gradients = self._gradients[frozen]
            piece = PieceInput(
                tf.TensorSpec(shape, inputs.dtype),
                tf.TensorSpec(shape[:1], tf.int32),
                tf.TensorSpec([], tf.int32),
                tf.TensorSpec([len(Mix._fields)]),
                tf.TensorSpec([]),
            )
            earlier = tf.nest.map_structure(tf.TensorSpec.from_tensor, gradients.zeros()) if accumulates else None
            function = tf.function(lambda *arguments: gradients(self._arrivals, *arguments), autograph=False)
            self.graphs[frozen, accumulates, shape] = function.get_concrete_function(
                piece, earlier, tf.TensorSpec([], tf.bool), tf.TensorSpec([len(Votes._fields)])
            )
        return self.graphs[frozen, accumulates, shape]


def _on_host(value: bool | tuple[float, ...]) -> tf.Tensor:
    with tf.device("/CPU:0"):
        return tf.constant(value)
