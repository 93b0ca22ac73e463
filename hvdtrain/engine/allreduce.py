"""Sums a step's gradients, tally and votes over the ranks."""

from typing import NamedTuple

import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.engine.gradients import Sums
from hvdtrain.strategy.table import Table

_HOST = "/CPU:0"


class Votes(NamedTuple):
    """Wishes that any one rank may have and all must act on at the same step. They travel with the gradients."""

    stop: bool = False
    save: bool = False


class Allreduce:
    """The votes and the count of arrivals stay on the host: reading anything from a GPU would wait for its queue."""

    def __init__(self, cluster: Cluster, table: Table, buckets: int) -> None:
        self._cluster, self._table, self._buckets = cluster, table, buckets
        self._slices = table.ranks or 1
        with tf.device(_HOST):
            self._arrivals = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._own, self._counted = (tf.Variable(tf.zeros(len(Votes._fields)), trainable=False) for _ in range(2))
        self._votes = Votes()
        cluster.pulse.arrivals_in_graph = self._count_arrivals

    def vote(self, votes: Votes) -> None:
        if votes != self._votes:
            with tf.device(_HOST):
                self._own.assign([float(vote) for vote in votes])
            self._votes = votes

    def result_of_vote(self) -> Votes:
        with tf.device(_HOST):
            return Votes(*(self._counted.numpy() > 0).tolist())

    def __call__(self, sums: Sums) -> Sums:
        return self.of_compressed(Sums(list(map(self.compress, sums.gradients)), sums.tally))

    def connect(self, sums: Sums) -> None:
        """Runs a job's first allreduces, with the buckets one by one in the order of the backward pass.

        Horovod runs the allreduces of one cycle in the order in which it first saw their names. On a GPU the host
        issues them long before they are ready, so in any other order the first bucket would wait behind the last."""
        allreduce = tf.function(self._cluster.allreduce, autograph=False)  # only a graph keeps the name
        for index, gradient in reversed(list(enumerate(sums.gradients))):
            allreduce(self.compress(gradient), f"bucket_{index}")

    def compress(self, gradient: tf.Tensor) -> tf.Tensor:
        """Returns a gradient as it travels. In fp16 it is divided first, since the mean fits where the sum may not."""
        return gradient if self._table.compression == "none" else tf.cast(gradient / self._slices, tf.float16)

    def of_compressed(self, sums: Sums) -> Sums:
        """Returns the sums over all ranks. Call it inside a graph, where each bucket leaves as soon as it is ready."""
        with tf.device(_HOST):
            self._counted.assign(self._cluster.allreduce(self._own.read_value(), "votes"))
            # This lets the watchdog see who is stuck inside the model. From a GPU, it would be a wait.
            with tf.control_dependencies([] if self._cluster.device.is_gpu else sums.gradients):
                self._arrivals.assign_add(1)
        buckets = enumerate(sums.gradients, self._buckets - len(sums.gradients))
        gradients = [self._sum_bucket(gradient, f"bucket_{index}") for index, gradient in buckets]
        with tf.control_dependencies(sums.gradients):  # NCCL keeps the order of issue, and no bucket should wait for it
            return Sums(gradients, self._cluster.allreduce(sums.tally, "tally"))

    def _sum_bucket(self, gradient: tf.Tensor, name: str) -> tf.Tensor:
        total = self._cluster.allreduce(gradient, name)
        return total if self._table.compression == "none" else tf.cast(total, tf.float32) * self._slices

    def _count_arrivals(self) -> int:
        with tf.device(_HOST):
            return int(self._arrivals.numpy())
