"""Sums a step's gradients, metrics and votes over the ranks."""

from typing import NamedTuple

import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.compiling import graph

_HOST = "/CPU:0"


class Sums(NamedTuple):
    """What a step adds up, first over micro-batches and then over ranks. Each slice has the weight 1."""

    gradients: list[tf.Tensor]  # times the loss scale; one for each bucket that is being trained
    metrics: tf.Tensor  # the loss, the task's metrics, and then the movement of every batch-norm statistic

    def add(self, other: "Sums") -> "Sums":
        return tf.nest.map_structure(tf.add, self, other)


class Votes(NamedTuple):
    """Requests that any one rank may make and that all must obey at the same step. They travel with the gradients."""

    stop: bool = False
    save: bool = False


class GradientAllreduce:
    """The part of a step that depends on the ranks.

    The votes and the count of arrivals stay on the host, because reading from a GPU would wait for its queue."""

    def __init__(self, cluster: Cluster, buckets: int, slices: int, fp16_compression: bool) -> None:
        self._cluster = cluster
        self._buckets = buckets
        self._slices = slices
        self._fp16_compression = fp16_compression
        self._votes = Votes()
        with tf.device(_HOST):
            self._arrivals = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._own_votes = tf.Variable(tf.zeros(len(Votes._fields)), trainable=False)
            self._all_votes = tf.Variable(tf.zeros(len(Votes._fields)), trainable=False)
        self._graph = graph(lambda sums: self.of_compressed(Sums([*map(self.compress, sums.gradients)], sums.metrics)))
        cluster.pulse.arrivals_in_graph = self._count_arrivals

    def __call__(self, sums: Sums) -> Sums:
        return self._graph(sums)

    def vote(self, votes: Votes) -> None:
        if votes != self._votes:
            with tf.device(_HOST):
                self._own_votes.assign([float(vote) for vote in votes])
            self._votes = votes

    def result_of_vote(self) -> Votes:
        with tf.device(_HOST):
            return Votes(*(self._all_votes.numpy() > 0).tolist())

    def connect(self, zeros: Sums) -> None:
        """Runs a job's first allreduces, with the buckets one by one in the order of the backward pass.

        Horovod runs the allreduces of one cycle in the order in which it first saw their names. On a GPU the host
        issues them long before they are ready, so in any other order the first bucket would wait behind the last."""
        allreduce = graph(self._cluster.allreduce)  # only a graph keeps the name
        for index, gradient in reversed(list(enumerate(zeros.gradients))):
            allreduce(self.compress(gradient), f"bucket_{index}")
        self(zeros).metrics.numpy()

    def compress(self, gradient: tf.Tensor) -> tf.Tensor:
        """Returns a gradient as it travels. In fp16 it is divided first, since the mean fits where the sum may not."""
        return tf.cast(gradient / self._slices, tf.float16) if self._fp16_compression else gradient

    def of_compressed(self, sums: Sums) -> Sums:
        """Returns the sums over all ranks. Call it inside a graph, where each bucket leaves as soon as it is ready."""
        with tf.device(_HOST):
            self._all_votes.assign(self._cluster.allreduce(self._own_votes.read_value(), "votes"))
            # This lets the watchdog see who is stuck inside the model. From a GPU, it would be a wait.
            with tf.control_dependencies([] if self._cluster.device.is_gpu else sums.gradients):
                self._arrivals.assign_add(1)
        buckets = enumerate(sums.gradients, self._buckets - len(sums.gradients))
        gradients = [self._sum_bucket(gradient, f"bucket_{index}") for index, gradient in buckets]
        with tf.control_dependencies(sums.gradients):  # NCCL keeps the order of issue, and no bucket should wait for it
            return Sums(gradients, self._cluster.allreduce(sums.metrics, "metrics"))

    def _sum_bucket(self, gradient: tf.Tensor, name: str) -> tf.Tensor:
        total = self._cluster.allreduce(gradient, name)
        return tf.cast(total, tf.float32) * self._slices if self._fp16_compression else total

    def _count_arrivals(self) -> int:
        with tf.device(_HOST):
            return int(self._arrivals.numpy())
