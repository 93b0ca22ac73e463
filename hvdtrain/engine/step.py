"""One training step: forward pass, loss, gradients, allreduce and update."""

import functools
from collections.abc import Callable

import tensorflow as tf

from hvdtrain.compiling import compiled, graph
from hvdtrain.engine.allreduce import GradientAllreduce, Sums, Votes
from hvdtrain.engine.batch import Batch, MicroBatch, Share, Variant, split_batch, unpack_hyperparameters
from hvdtrain.engine.buckets import join
from hvdtrain.engine.learner import Learner, Weights
from hvdtrain.engine.optimizers import Bucket, Rates
from hvdtrain.engine.overlap import OverlappedBackward

# What the update reports, after the loss and the task's metrics.
UPDATE_METRICS = ("grad_norm", "l2_penalty", "loss_scale", "skipped_steps", "skipped_in_a_row")


class Step:
    """A learner's compiled programs. They do not depend on the ranks, so they last as long as the learner.

    On a GPU, a call only queues work: it copies nothing to or from the device."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.metric_names = ("loss", *learner.metric_names, *UPDATE_METRICS)
        self._split = graph(split_batch)
        self._add = graph(Sums.add)
        self._backward = functools.cache(self._compile_backward)
        self._overlapped = functools.cache(self._compile_overlapped)
        # XLA is fast at elementwise work on a few large vectors, so the update is compiled on a CPU too. Every rank
        # must compute bit-identical results here, or the ranks' weights would drift apart.
        self._update = compiled(functools.partial(update, learner), "update", autotune=not learner.is_on_gpu)

    def __call__(
        self,
        batch: Batch,
        share: Share,
        allreduce: GradientAllreduce | None,
        votes: Votes,
        on_own_sums: Callable[[Sums], None] | None = None,
    ) -> tuple[tf.Tensor, Votes]:
        """Trains on a batch. Returns the values of `metric_names`, still on the device, and the votes of all ranks.

        `on_own_sums` is called before the allreduce, which then does not overlap the backward pass."""
        if allreduce is None:
            sums = self.local_sums(batch, share)
        else:
            allreduce.vote(votes)
            if share.overlap and not on_own_sums:
                sums = self.overlapped_sums(batch, share, allreduce)
            else:
                sums = self.local_sums(batch, share)
                if on_own_sums:
                    on_own_sums(sums)
                sums = allreduce(sums)
            votes = allreduce.result_of_vote()
        return self.update(sums, batch), votes

    def local_sums(self, batch: Batch, share: Share) -> Sums:
        """Accumulates the gradients of this rank's micro-batches. It changes no state, and needs no other rank."""
        backward = self._overlapped(share.variant) if share.overlap else self._backward(share.variant)
        return functools.reduce(self._add, map(backward, self._split(share, batch)))

    def overlapped_sums(self, batch: Batch, share: Share, allreduce: GradientAllreduce) -> Sums:
        """Returns the sums over all ranks. Each bucket is sent during the last micro-batch's backward pass."""
        backward = self._overlapped(share.variant)
        *first, last = self._split(share, batch)
        earlier = [functools.reduce(self._add, map(backward, first))] if first else []
        return backward.with_allreduce(allreduce, last, *earlier)

    def update(self, sums: Sums, batch: Batch) -> tf.Tensor:
        return self._update(sums, batch.hyperparameters)

    def _compile_backward(self, variant: Variant) -> Callable[[MicroBatch], Sums]:
        """XLA compiles one program for each shape. Without XLA, one graph serves every image size."""
        learner = self.learner

        def backward(batch: MicroBatch) -> Sums:
            frozen_outputs = learner.task.frozen_outputs(batch)
            return forward_backward(learner, variant, batch, *learner.state.read(), frozen_outputs)

        if learner.xla or variant.from_features:
            return compiled(backward, "head" if variant.freeze_backbone else "model")
        return graph(backward, [learner.micro_batch_spec()])

    def _compile_overlapped(self, variant: Variant) -> OverlappedBackward:
        differentiate = functools.partial(forward_backward, self.learner, variant)
        return OverlappedBackward(self.learner, variant.freeze_backbone, differentiate, self._backward(variant))


def forward_backward(
    learner: Learner,
    variant: Variant,
    batch: MicroBatch,
    model: Weights,
    loss_scale: tf.Tensor,
    frozen_outputs: list[tf.Tensor],
) -> Sums:
    """Returns one micro-batch's gradients and metrics, weighted by its share of a slice."""
    network = learner.network
    task = learner.task
    hyperparameters = unpack_hyperparameters(batch.hyperparameters)
    share = tf.cast(tf.shape(batch.labels)[0], tf.float32) / hyperparameters.slice_size
    first_trained = network.first_trained(variant.freeze_backbone)
    trained = model.trainable[first_trained:]

    x = batch.inputs if variant.from_features else task.model_inputs(network.normalise(batch.inputs), batch)
    movements = []  # the changes in batch norm's moving averages
    regularisation = 0.0
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(trained)
        for index, (segment, weights, statistics) in enumerate(zip(network.segments, *model, strict=True)):
            if variant.from_features and index < first_trained:
                movements.append(tf.zeros_like(statistics))
                continue
            with learner.dropout.at(batch, variant.patch_dropout):
                x, moved, added = segment(x, weights, statistics, batch.seed, training=index >= first_trained)
            movements.append(moved - statistics)
            regularisation += added
        outputs = tf.cast(x, tf.float32)
        loss = tf.reduce_mean(task.loss(outputs, batch, *frozen_outputs)) + regularisation
        scaled_loss = loss * share * loss_scale  # scaled so that small gradients do not vanish in fp16
    gradients = tape.gradient(scaled_loss, trained, unconnected_gradients="zero")

    metrics = task.metrics(outputs, batch)
    means = [tf.reduce_mean(tf.cast(metrics[name], tf.float32)) for name in learner.metric_names]
    return Sums(gradients, share * join([loss, *means, *movements]))


def update(learner: Learner, sums: Sums, hyperparameter_vector: tf.Tensor) -> tf.Tensor:
    """Applies the gradients of the global batch, and returns the step's metrics.

    If the loss or any gradient is not finite, the step is skipped. Every rank has the same sums, so all skip it."""
    segments = learner.network.segments
    state = learner.state
    optimizer = learner.optimizer
    counters = state.counters
    hyperparameters = unpack_hyperparameters(hyperparameter_vector)
    sizes = [1, len(learner.metric_names), *(segment.statistics.size for segment in segments)]
    loss, metrics, *movements = tf.split(sums.metrics / learner.slices, sizes)
    # What weight decay would add to the loss, if it were part of it.
    decayed = [flat[: segment.decayed] for segment, flat in zip(segments, state.model.trainable, strict=True)]
    l2_penalty = 0.0 if optimizer.decouples_decay else hyperparameters.weight_decay * _squared_norm(decayed) / 2

    # Unscale, average and clip the gradients.
    factor = 1 / (state.loss_scale * learner.slices)
    grad_norm = tf.sqrt(_squared_norm([gradient * factor for gradient in sums.gradients]))
    is_finite = tf.math.is_finite(grad_norm + tf.reduce_sum(join([loss, *movements])))
    if optimizer.clip_norm:
        factor *= optimizer.clip_norm / tf.maximum(grad_norm, optimizer.clip_norm)

    def commit(variable: tf.Variable, value: tf.Tensor) -> None:
        variable.assign(tf.where(is_finite, value, variable))

    # Update each bucket's weights. The backbone has its own update counter, because it is not updated while frozen.
    first_trained = len(segments) - len(sums.gradients)
    for name in ("updates", "backbone_updates") if first_trained == 0 else ("updates",):
        commit(counters[name], counters[name] + 1)
    for index, gradient in enumerate(sums.gradients, first_trained):
        segment = segments[index]
        weights = state.model.trainable[index]
        slots = [slot[index] for slot in state.slots.values()]
        decay = tf.where(tf.range(segment.weights.size) < segment.decayed, hyperparameters.weight_decay * weights, 0.0)
        old_slots = [slot.read_value() for slot in slots]
        bucket = Bucket(
            segment.weights, weights.read_value(), gradient * factor, decay, old_slots, segment.decayed, segment.hidden
        )
        learning_rate = hyperparameters.learning_rate
        if segment.rate_factors is not None:
            learning_rate *= segment.rate_factors
        number = tf.cast(counters["updates" if segment is segments[-1] else "backbone_updates"], tf.float32)
        rates = Rates(learning_rate, hyperparameters.momentum, hyperparameters.weight_decay, number)
        new_weights, new_slots = optimizer.rule(bucket, rates)
        for variable, value in zip([weights, *slots], [new_weights, *new_slots], strict=True):
            commit(variable, value)
    for statistics, movement in zip(state.model.statistics, movements, strict=True):
        commit(statistics, statistics + movement)

    # Update the weight average (EMA). Its window is at most a ninth of the steps so far. Otherwise the average of a
    # short run would stay close to the initial weights.
    if state.ema is not None and optimizer.ema is not None:
        commit(counters["averaged"], counters["averaged"] + 1)
        newest = tf.maximum(1 - optimizer.ema, 9 / (10 + tf.cast(counters["averaged"], tf.float32)))
        for average, current in zip(tf.nest.flatten(state.ema), tf.nest.flatten(state.model), strict=True):
            commit(average, average + newest * (current - average))

    # Count skipped steps, and adjust the loss scale.
    good = tf.cast(is_finite, tf.int64)
    counters["good_in_a_row"].assign(good * (counters["good_in_a_row"] + 1))
    counters["skipped_in_a_row"].assign((1 - good) * (counters["skipped_in_a_row"] + 1))
    counters["skipped"].assign_add(1 - good)
    state.loss_scale.assign(
        learner.scaling.after(state.loss_scale.read_value(), counters["good_in_a_row"].read_value())
    )
    return join(
        [loss, metrics, grad_norm, l2_penalty, state.loss_scale, counters["skipped"], counters["skipped_in_a_row"]]
    )


def _squared_norm(vectors: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(tf.square(vector)) for vector in vectors])
