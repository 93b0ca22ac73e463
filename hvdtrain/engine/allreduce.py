"""Sums a step's gradients, metrics and votes over the ranks."""

from typing import NamedTuple

import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.compiling import graph

_HOST = "/CPU:0"


class Sums(NamedTuple):
    """The values that a step sums, first over micro-batches and then over ranks. Each slice has a weight of 1."""

    gradients: list[tf.Tensor]  # multiplied by the loss scale; one for each bucket that is being trained
    metrics: tf.Tensor  # the loss, the task's metrics, and then the change in every batch-norm statistic

    def add(self, other: "Sums") -> "Sums":
        return tf.nest.map_structure(tf.add, self, other)


class Votes(NamedTuple):
    """Requests that any rank may make and that all ranks obey at the same step. They are sent with the gradients."""

    stop: bool = False
    save: bool = False
    regroup: bool = False


class GradientAllreduce:
    """Sums a step's results over the ranks. This is the only part of a step that depends on the ranks.

    The votes and the count of arrivals at the allreduce are kept on the host, because reading them from a GPU would
    wait for all of its queued work."""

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
        """Runs a job's first allreduces, one bucket at a time in the order of the backward pass.

        Within one cycle, Horovod runs allreduces in the order in which it first saw their names. On a GPU, the host
        issues allreduces long before their gradients are ready. In any other order, the first bucket would wait behind
        the last."""
        allreduce = graph(self._cluster.allreduce)  # the allreduce keeps its name only inside a graph
        for index, gradient in reversed(list(enumerate(zeros.gradients))):
            allreduce(self.compress(gradient), f"bucket_{index}")
        self(zeros).metrics.numpy()

    def compress(self, gradient: tf.Tensor) -> tf.Tensor:
        """Returns a gradient in the form in which it is sent.

        With fp16 compression it is first divided by the number of slices, because the sum may overflow where the mean
        fits."""
        return tf.cast(gradient / self._slices, tf.float16) if self._fp16_compression else gradient

    def of_compressed(self, sums: Sums) -> Sums:
        """Returns the sums over all ranks.

        Call it inside a graph, so that each bucket is sent as soon as it is ready."""
        is_gpu = self._cluster.device.is_gpu
        # Count an arrival only once the gradients exist, so that the watchdog can see which rank is stuck inside the
        # model. On a GPU this dependency is left out, because it would make the host wait.
        with tf.device(_HOST), tf.control_dependencies([] if is_gpu else sums.gradients):
            self._arrivals.assign_add(1)
        buckets = enumerate(sums.gradients, self._buckets - len(sums.gradients))
        gradients = [self._sum_bucket(gradient, f"bucket_{index}") for index, gradient in buckets]
        # NCCL runs collectives in the order of issue, so send the metrics last, where no bucket waits for them.
        with tf.control_dependencies(sums.gradients):
            totals = Sums(gradients, self._cluster.allreduce(sums.metrics, "metrics"))
        # An allreduce that NCCL has aborted ends as if it had succeeded, with wrong sums. Any later collective fails,
        # so where ranks outlive that, the votes go last and prove the sums.
        proved = tf.nest.flatten(totals) if is_gpu and self._cluster.may_change else []
        with tf.device(_HOST), tf.control_dependencies(proved):
            self._all_votes.assign(self._cluster.allreduce(self._own_votes.read_value(), "votes"))
        return totals

    def _sum_bucket(self, gradient: tf.Tensor, name: str) -> tf.Tensor:
        total = self._cluster.allreduce(gradient, name)
        return tf.cast(total, tf.float32) * self._slices if self._fp16_compression else total

    def _count_arrivals(self) -> int:
        with tf.device(_HOST):
            return int(self._arrivals.numpy())
