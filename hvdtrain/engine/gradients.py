"""The forward and backward pass over one micro-batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.compiling import compiled
from hvdtrain.engine.buckets import join
from hvdtrain.engine.network import Network, Part
from hvdtrain.engine.objective import Objective, class_logits, label_ranks, mixed
from hvdtrain.engine.recipe.dropping import Dropping
from hvdtrain.engine.recipe.teaching import Teaching
from hvdtrain.engine.stages import Stages, compiled_in_stages
from hvdtrain.engine.state import State, Weights
from hvdtrain.input.augmentation.mixing import Mix

SCORES = ("loss", "top1", "top5")


class MicroBatchInput(NamedTuple):
    inputs: tf.Tensor
    labels: tf.Tensor
    seed: tf.Tensor
    mix: tf.Tensor
    slice_size: tf.Tensor
    drops: tf.Tensor  # the phase's drop_path and dropout


class Recipe(NamedTuple):
    """What the table asks of a forward pass."""

    objective: Objective
    dropping: Dropping
    teaching: Teaching | None
    mixes: bool


class Sums(NamedTuple):
    """Over micro-batches and then over ranks, with each slice weighing 1."""

    gradients: list[tf.Tensor]  # times the loss scale; one for each part that is being trained
    tally: tf.Tensor  # the scores, then the movement of every statistic

    @classmethod
    def spec(cls, parts: Sequence[Part], first_trained: int = 0) -> "Sums":
        gradients = [tf.TensorSpec([part.weights.size]) for part in parts[first_trained:]]
        return cls(gradients, tf.TensorSpec([len(SCORES) + sum(part.statistics.size for part in parts)]))


class Gradients:
    """Without XLA, one graph serves every image size. XLA compiles the whole pass as one program, which is the
    fastest and the smallest. That cannot hold a collective, so for an `overlap` with the allreduce it is compiled in
    stages, each of which ends in one bucket's gradient."""

    def __init__(self, network: Network, state: State, recipe: Recipe, xla: bool, frozen: bool, overlap: bool) -> None:
        self._network = network
        self._state = state
        self._recipe = recipe
        self._first_trained = len(network.parts) - 1 if frozen else 0
        self.any_sums = Sums.spec(network.parts, self._first_trained)
        self.any_input = MicroBatchInput(
            tf.TensorSpec([None, *network.spec.input_shape], network.input_dtype),
            tf.TensorSpec([None, *network.spec.label_shape], tf.int64),
            tf.TensorSpec([], tf.int64),
            tf.TensorSpec([len(Mix._fields)]),
            tf.TensorSpec([]),
            tf.TensorSpec([2]),
        )
        name = "head" if frozen else "model"
        self._in_stages = xla and overlap and len(self.any_sums.gradients) > 1
        if self._in_stages:
            self._stages = compiled_in_stages(self._last_bucket_first, name)
            self._teach = compiled(self._teachers_logits, "teacher")
            self._function = tf.function(lambda it: self.for_overlap(it, lambda _, own: own), autograph=False)
        elif xla:
            self._function = compiled(self._local_sums, name)
        else:
            self._function = tf.function(self._local_sums, [self.any_input], autograph=False)

    def __call__(self, micro_batch: MicroBatchInput) -> Sums:
        return self._function(micro_batch)

    def for_overlap(self, micro_batch: MicroBatchInput, finish: Callable[[int, tf.Tensor], tf.Tensor]) -> Sums:
        """Returns the sums, with `finish(bucket, gradient)` in place of each gradient. Call it inside a graph."""
        if not self._in_stages:
            sums = self(micro_batch)
            return Sums([finish(*numbered) for numbered in enumerate(sums.gradients)], sums.tally)
        taught = self._teach(micro_batch) if self._recipe.teaching else []
        stages = self._stages(micro_batch, *self._read_state(), taught)
        gradients: list[tf.Tensor] = []
        tallies = []
        handed_over: list[tf.Operation] = []
        for bucket in reversed(range(len(self.any_sums.gradients))):
            with tf.control_dependencies(handed_over):
                gradient, *tally = next(stages)
            gradient, handed_over = _hand_over(finish(bucket, gradient))
            gradients.insert(0, gradient)
            tallies += tally
        return Sums(gradients, *tallies)

    def _local_sums(self, micro_batch: MicroBatchInput) -> Sums:
        return self._differentiate(micro_batch, *self._read_state(), self._teachers_logits(micro_batch))

    def _last_bucket_first(self, *arguments: Any) -> Stages:
        sums = self._differentiate(*arguments)
        last, *others = reversed(sums.gradients)
        return [[last, sums.tally], *([gradient] for gradient in others)]

    def _read_state(self) -> tuple[Weights, tf.Tensor]:
        return tf.nest.map_structure(tf.convert_to_tensor, (self._state.model, self._state.loss_scale))

    def _teachers_logits(self, micro_batch: MicroBatchInput) -> list[tf.Tensor]:
        teaching = self._recipe.teaching
        return [teaching.logits(micro_batch.inputs, micro_batch.mix)] if teaching else []

    def _differentiate(
        self, micro_batch: MicroBatchInput, model: Weights, loss_scale: tf.Tensor, taught: list[tf.Tensor]
    ) -> Sums:
        x = self._network.normalise(micro_batch.inputs)
        if self._recipe.mixes:
            x = mixed(x, micro_batch.mix)
        trained = model.trainable[self._first_trained :]
        movements = []
        penalty = 0.0
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(trained)
            for index, (part, weights, statistics) in enumerate(zip(self._network.parts, *model, strict=True)):
                with self._recipe.dropping.at(micro_batch.seed, micro_batch.drops):
                    x, moved, added = part(x, weights, statistics, micro_batch.seed, index >= self._first_trained)
                movements.append(moved - statistics)
                penalty += added
            scaled_loss, tally = self._scores(x, micro_batch, penalty, movements, loss_scale, *taught)
        return Sums(tape.gradient(scaled_loss, trained, unconnected_gradients="zero"), tally)

    def _scores(
        self,
        outputs: tf.Tensor,
        micro_batch: MicroBatchInput,
        penalty: tf.Tensor,
        movements: list[tf.Tensor],
        scale: tf.Tensor,
        teachers_logits: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        logits, labels = class_logits(outputs), tf.cast(micro_batch.labels, tf.int32)
        share = tf.cast(tf.shape(logits)[0], tf.float32) / micro_batch.slice_size
        loss = tf.reduce_mean(self._recipe.objective(logits, labels, micro_batch.mix[0], teachers_logits)) + penalty
        ranks = label_ranks(tf.stop_gradient(logits), labels)
        hits = [tf.reduce_mean(tf.cast(ranks < k, tf.float32)) for k in (1, 5)]
        return loss * share * scale, tf.stop_gradient(share * join([loss, *hits, *movements]))


def _hand_over(gradient: tf.Tensor) -> tuple[tf.Tensor, list[tf.Operation]]:
    """Returns the gradient, and a control input that holds an operation back until its allreduce has been issued.

    An allreduce waits for all that the GPU has queued when it is issued, so it must come before the next stage. A plain
    dependency on it would wait for its end. But the successors of a synchronous GPU operation run breadth first in one
    thread, so one more step on the stage's path puts the allreduce first. Grappler keeps both of these operations."""
    gradient = tf.ensure_shape(gradient, gradient.shape)
    with tf.control_dependencies([gradient]):
        return gradient, [tf.raw_ops.ControlTrigger()]
