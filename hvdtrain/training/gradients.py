"""The forward and backward pass over one piece, and the allreduce that overlaps it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.strategy.table import Table
from hvdtrain.training.layout import join
from hvdtrain.training.network import Network, Part
from hvdtrain.training.objective import class_logits, cross_entropy, label_ranks, mixed
from hvdtrain.training.state import State


class PieceInput(NamedTuple):
    inputs: tf.Tensor
    labels: tf.Tensor
    seed: tf.Tensor
    mix: tf.Tensor
    slice_size: tf.Tensor


class Sums(NamedTuple):
    """Over pieces and then over ranks, with each slice weighing 1."""

    gradients: list[tf.Tensor]  # times the loss scale; one for each part that is being trained
    tally: tf.Tensor  # loss, top-1, top-5, then the movement of every statistic


class Gradients:
    """One graph serves every piece of a step, the last of which also reduces. XLA never contains a collective: it
    compiles the whole pass, or with several ranks each part by itself, so that a bucket leaves once it is ready."""

    def __init__(self, network: Network, state: State, table: Table, cluster: Cluster, xla: bool, frozen: bool) -> None:
        self._network, self._state, self._table, self._cluster = network, state, table, cluster
        self._first_trained = len(network.parts) - 1 if frozen else 0
        self._mixes = any(phase.mixup or phase.cutmix for phase in table.phases)
        compiled = functools.partial(tf.function, jit_compile=True, autograph=False)
        in_segments = xla and cluster.size > 1 and len(network.parts) > 1
        segment: Callable[..., Any] = compiled if in_segments else lambda function: function
        self._segments = [segment(self._segment(index, part)) for index, part in enumerate(network.parts)]
        self._score = segment(self._scores)
        self._local = compiled(self._local_sums) if xla and not in_segments else self._local_sums

    def __call__(
        self, arrivals: tf.Variable, piece: PieceInput, earlier: Sums | None, reduce: tf.Tensor, votes: tf.Tensor
    ) -> tuple[Sums, tf.Tensor]:
        sums = self._local(piece)
        if earlier is not None:
            sums = tf.nest.map_structure(tf.add, sums, earlier)
        if self._cluster.size == 1:
            return sums, votes

        def total(tensor: tf.Tensor, name: str, compress: bool = False) -> tf.Tensor:
            return tf.cond(reduce, lambda: self._allreduce(tensor, name, compress), lambda: tensor)

        with tf.device("/CPU:0"):  # so that reading the votes does not wait for the GPU
            votes = total(votes, "votes")
            with tf.control_dependencies(sums.gradients):
                arrivals.assign_add(tf.cast(reduce, tf.int64))
        compress = self._table.compression == "fp16"
        buckets = enumerate(sums.gradients, self._first_trained)
        gradients = [total(gradient, f"bucket_{index}", compress) for index, gradient in buckets]
        return Sums(gradients, total(sums.tally, "tally")), votes

    def zeros(self) -> Sums:
        parts = self._network.parts
        gradients = [tf.zeros(part.weights.size) for part in parts[self._first_trained :]]
        return Sums(gradients, tf.zeros(3 + sum(part.statistics.size for part in parts)))

    def _allreduce(self, tensor: tf.Tensor, name: str, compress: bool) -> tf.Tensor:
        if not compress:
            return self._cluster.allreduce(tensor, name)
        slices = self._table.ranks or 1  # the mean fits in fp16 where the sum may not
        return tf.cast(self._cluster.allreduce(tf.cast(tensor / slices, tf.float16), name), tf.float32) * slices

    def _local_sums(self, piece: PieceInput) -> Sums:
        weights, statistics = ([flat.read_value() for flat in flats] for flats in self._state.model)
        trained, x, movements, penalty = weights[self._first_trained :], piece.inputs, [], 0.0
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(trained)
            for segment, own_weights, own_statistics in zip(self._segments, weights, statistics, strict=True):
                x, movement, added = segment(x, own_weights, own_statistics, piece.seed, piece.mix)
                movements.append(movement)
                penalty += added
            scaled_loss, tally = self._score(x, piece, penalty, movements, self._state.loss_scale.read_value())
        return Sums(tape.gradient(scaled_loss, trained, unconnected_gradients="zero"), tally)

    def _segment(self, index: int, part: Part) -> Callable[..., tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
        def forward(
            x: tf.Tensor, weights: tf.Tensor, statistics: tf.Tensor, seed: tf.Tensor, mix: tf.Tensor
        ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            if index == 0:
                x = self._network.normalise(x)
                x = tf.stop_gradient(mixed(x, mix) if self._mixes else x)
            x, moved, penalty = part(x, weights, statistics, seed, training=index >= self._first_trained)
            return x, tf.stop_gradient(moved - statistics), penalty

        return forward

    def _scores(
        self, outputs: tf.Tensor, piece: PieceInput, penalty: tf.Tensor, movements: list[tf.Tensor], scale: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        logits = class_logits(outputs)
        share = tf.cast(tf.shape(logits)[0], tf.float32) / piece.slice_size
        loss = tf.reduce_mean(cross_entropy(logits, piece.labels, self._table.label_smoothing, piece.mix[0])) + penalty
        ranks = label_ranks(tf.stop_gradient(logits), piece.labels)
        hits = [tf.reduce_mean(tf.cast(ranks < k, tf.float32)) for k in (1, 5)]
        return loss * share * scale, tf.stop_gradient(share * join([loss, *hits, *movements]))
