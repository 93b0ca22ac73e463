"""One training step: this rank's micro-batches, one allreduce a bucket, one update."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.xla_flags import without_autotuning
from hvdtrain.compiling import compiled
from hvdtrain.engine.allreduce import Allreduce, Votes
from hvdtrain.engine.gradients import Gradients, MicroBatchInput, Recipe, Sums
from hvdtrain.engine.loss_scale import LossScale
from hvdtrain.engine.network import Network
from hvdtrain.engine.state import State
from hvdtrain.engine.update import decay_term, update
from hvdtrain.input.training_batches import Batch
from hvdtrain.strategy.micro_batches import MicroBatch
from hvdtrain.strategy.table import Phase, Table


class Step:
    """On a GPU, `run` only queues work: nothing in it is copied to or from the device."""

    def __init__(
        self,
        network: Network,
        state: State,
        table: Table,
        recipe: Recipe,
        scaling: LossScale,
        cluster: Cluster,
        xla: bool,
    ) -> None:
        self._xla, self._is_alone = xla, cluster.sharing_ranks == 1
        self._gradients = functools.cache(functools.partial(Gradients, network, state, recipe, xla))
        self._allreduce = Allreduce(cluster, table, len(network.parts))
        self.reduce = _graph(self._allreduce.__call__)
        self.connect = self._allreduce.connect
        self._cut, self._add = _graph(_cut), _graph(_add)
        self._overlapped = functools.cache(self._overlap_with_allreduce)
        # Elementwise work on a few large vectors is what XLA is good at, on a CPU too.
        self._update = compiled(functools.partial(update, network, state, table, scaling), "update")
        self._is_gpu = cluster.device.is_gpu
        self._compiled_updates: set[int] = set()  # by the number of buckets that are trained
        decay = 0.0 if table.optimizer in ("adamw", "lamb") else table.weight_decay  # decoupled decay is in no loss
        self.decay_term = _graph(lambda: decay_term(network, state, decay))
        self._on_device = functools.cache(lambda numbers: tf.identity(tf.constant(numbers, tf.float32)))

    def run(
        self, phase: Phase, micro_batches: Sequence[MicroBatch], batch: Batch, votes: Votes, overlap: bool = False
    ) -> tuple[tf.Tensor, Votes]:
        """The whole step. Returns the fields of a `Reading`, still on the device, and what any rank has voted for."""
        if self._is_alone:
            sums = self.local_sums(phase, micro_batches, batch, overlap)  # forward, loss and gradients
        else:
            self._allreduce.vote(votes)
            if overlap:
                sums = self.overlapped_sums(phase, micro_batches, batch)
            else:
                sums = self.reduce(self.local_sums(phase, micro_batches, batch, overlap))
            votes = self._allreduce.result_of_vote()
        return self.update(sums, batch.rates), votes

    def update(self, sums: Sums, rates: tf.Tensor) -> tf.Tensor:
        """Applies the sums. Every rank must compute the very same bits here, or their weights would drift apart."""
        if not self._is_gpu or len(sums.gradients) in self._compiled_updates:
            return self._update(sums, rates)
        with without_autotuning():
            result = self._update(sums, rates)
        self._compiled_updates.add(len(sums.gradients))
        return result

    def local_sums(self, phase: Phase, micro_batches: Sequence[MicroBatch], batch: Batch, overlap: bool) -> Sums:
        """Changes no state, and needs no other rank."""
        gradients = self._gradients(phase.freeze_backbone, overlap)
        return functools.reduce(self._add, map(gradients, self._inputs(phase, micro_batches, batch)))

    def overlapped_sums(self, phase: Phase, micro_batches: Sequence[MicroBatch], batch: Batch) -> Sums:
        """`local_sums` and `reduce` in one, so that buckets leave during the last micro-batch's backward pass."""
        gradients = self._gradients(phase.freeze_backbone, True)
        *first, last = self._inputs(phase, micro_batches, batch)
        earlier = [functools.reduce(self._add, map(gradients, first))] if first else []
        return self._overlapped(gradients, bool(earlier))(last, *earlier)

    def _overlap_with_allreduce(self, gradients: Gradients, accumulates: bool) -> Callable[..., Sums]:
        def sums(micro_batch: MicroBatchInput, *earlier: Sums) -> Sums:
            def finish(bucket: int, gradient: tf.Tensor) -> tf.Tensor:
                return self._allreduce.compress(sum((it.gradients[bucket] for it in earlier), gradient))

            last = gradients.for_overlap(micro_batch, finish)
            return self._allreduce.of_compressed(last._replace(tally=sum((it.tally for it in earlier), last.tally)))

        return _graph(
            sums, None if self._xla else [gradients.any_input, *([gradients.any_sums] if accumulates else [])]
        )

    def _inputs(self, phase: Phase, micro_batches: Sequence[MicroBatch], batch: Batch) -> list[MicroBatchInput]:
        sizes = tuple(micro_batch.size for micro_batch in micro_batches)
        of_phase = self._on_device(phase.batch_size), self._on_device((phase.drop_path, phase.dropout))
        return self._cut(sizes, batch.inputs, batch.labels, batch.seeds, batch.mixes, *of_phase)


def _cut(
    sizes: tuple[int, ...],
    inputs: tf.Tensor,
    labels: tf.Tensor,
    seeds: tf.Tensor,
    mixes: tf.Tensor,
    slice_size: tf.Tensor,
    drops: tf.Tensor,
) -> list[MicroBatchInput]:
    """By indexing: for these types, `tf.split` and `tf.unstack` have no GPU kernel, and would go through the host."""
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [
        MicroBatchInput(inputs[start:end], labels[start:end], seeds[number], mixes[number], slice_size, drops)
        for number, (start, end) in enumerate(edges)
    ]


def _add(first: Sums, second: Sums) -> Sums:
    return tf.nest.map_structure(tf.add, first, second)


def _graph(function: Callable[..., Any], signature: list[Any] | None = None) -> Any:
    return tf.function(function, signature, autograph=False)
