"""Single-label and multi-label classification: the targets, the losses and the accuracies."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from hvdtrain.engine.batch import MicroBatch, unpack_hyperparameters
from hvdtrain.engine.task import Task
from hvdtrain.input.augmentation.mixing import Mix

LossFunction = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # from targets and logits to one loss for each sample

_SMALLEST_DOUBT = 1e-12  # keeps the gradient of the focal factor finite at a probability of 1


@dataclass(frozen=True, eq=False)
class Classification(Task):
    multi_label: bool
    loss_function: str | LossFunction = "softmax"  # or bce, bce_sum, focal, or the user's own
    class_weights: np.ndarray | None = None
    target_threshold: float | None = None
    focal_gamma: float = 2
    mixes: bool = False  # whether any phase uses mixup or CutMix

    def model_inputs(self, normalised: tf.Tensor, batch: MicroBatch) -> tf.Tensor:
        return mixed(normalised, batch.mix) if self.mixes else normalised

    def loss(self, outputs: tf.Tensor, batch: MicroBatch, *frozen_outputs: tf.Tensor) -> tf.Tensor:
        logits = class_logits(outputs)
        classes = logits.shape[-1]
        smoothing = unpack_hyperparameters(batch.hyperparameters).label_smoothing
        labels = tf.cast(batch.labels, tf.int32)
        one_hot = tf.cast(labels, tf.float32) if self.multi_label else tf.one_hot(labels, classes)
        present = _blend(one_hot, Mix(*tf.unstack(batch.mix)).mixup_lambda)
        weights = 1.0 if self.class_weights is None else self.class_weights
        # Weight the smoothing term by the image's own class weight. PyTorch weights each class's share of the smoothing
        # instead, which would teach the model to predict a rare class for every image.
        image_weights = 1.0 if self.class_weights is None else tf.reduce_sum(present * weights, axis=1, keepdims=True)

        if self.loss_function in ("softmax", "focal") and not self.multi_label:
            targets = (1 - smoothing) * present * weights + smoothing / classes * image_weights
            log_probabilities = tf.nn.log_softmax(logits)
            return -tf.reduce_sum(targets * self._focus(1 - tf.exp(log_probabilities)) * log_probabilities, axis=1)

        targets = (1 - smoothing) * present + smoothing / (2 if self.multi_label else classes)
        if callable(self.loss_function):
            losses = self.loss_function(targets, logits)
            return losses if self.class_weights is None else losses * tf.squeeze(image_weights, 1)
        if self.target_threshold is not None:
            targets = tf.cast(targets > self.target_threshold, tf.float32)
        losses = tf.nn.sigmoid_cross_entropy_with_logits(targets, logits)
        losses *= self._focus(targets * tf.sigmoid(-logits) + (1 - targets) * tf.sigmoid(logits))
        return self.over_classes(losses * (1 + (weights - 1) * present if self.multi_label else image_weights))

    def metrics(self, outputs: tf.Tensor, batch: MicroBatch) -> dict[str, tf.Tensor]:
        return accuracies(outputs, batch.labels)

    def over_classes(self, losses: tf.Tensor) -> tf.Tensor:
        """Reduces per-class losses to one loss for each sample."""
        return (tf.reduce_mean if self.loss_function == "bce" else tf.reduce_sum)(losses, axis=1)

    def _focus(self, doubt: tf.Tensor) -> tf.Tensor | float:
        """Returns the factor by which focal loss (Lin et al. 2017) down-weights confident, correct predictions."""
        return tf.maximum(doubt, _SMALLEST_DOUBT) ** self.focal_gamma if self.loss_function == "focal" else 1.0


def accuracies(outputs: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
    ranks = label_ranks(class_logits(outputs), tf.cast(labels, tf.int32))
    return {"top1": ranks < 1, "top5": ranks < 5}


def class_logits(outputs: tf.Tensor) -> tf.Tensor:
    """Returns float32 logits. One output z becomes the logits (0, z), whose softmax loss is the sigmoid loss."""
    logits = tf.cast(outputs, tf.float32)
    return tf.pad(logits, [[0, 0], [1, 0]]) if logits.shape[-1] == 1 else logits


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns each sample's plain cross-entropy, without smoothing or class weights."""
    if labels.shape.rank == 2:
        return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(labels, tf.float32), logits), axis=1)
    return -tf.reduce_sum(tf.one_hot(labels, logits.shape[-1]) * tf.nn.log_softmax(logits), axis=1)


def probabilities_of(logits: tf.Tensor, multi_label: bool) -> tf.Tensor:
    return tf.sigmoid(logits) if multi_label else tf.nn.softmax(logits)


def label_ranks(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns how many classes score higher than the correct class, for each sample.

    Unlike in `in_top_k`, neither a tie nor a NaN counts as a hit. If an image has several correct classes, the
    highest-scoring one counts. An image with no correct class is a miss."""
    if labels.shape.rank == 2:
        highest = tf.argmax(tf.where(labels > 0, logits, float("-inf")), axis=1, output_type=tf.int32)
        return tf.where(tf.reduce_any(labels > 0, axis=1), label_ranks(logits, highest), float("inf"))
    classes = tf.range(logits.shape[-1])[None]
    right = tf.reduce_sum(tf.where(classes == labels[:, None], logits, 0), axis=1, keepdims=True)
    before = tf.where(classes < labels[:, None], logits >= right, logits > right)
    ranks = tf.reduce_sum(tf.cast(before, tf.float32), axis=1)
    return tf.where(tf.reduce_all(tf.math.is_finite(logits), axis=1), ranks, float("inf"))


def mixed(inputs: tf.Tensor, mix_vector: tf.Tensor) -> tf.Tensor:
    """Applies mixup or CutMix. Each sample is mixed with the sample at its position in the reversed micro-batch."""
    mix = Mix(*tf.unstack(mix_vector))
    own_share = mix.pixel_lambda
    if inputs.shape.rank == 4:
        rows, columns = (tf.cast(tf.range(tf.shape(inputs)[axis]), tf.float32) for axis in (1, 2))
        in_rows = (rows >= mix.top) & (rows < mix.bottom)
        in_columns = (columns >= mix.left) & (columns < mix.right)
        own_share = tf.where(in_rows[:, None, None] & in_columns[:, None], 0.0, own_share)
    return _blend(inputs, own_share)


def _blend(rows: tf.Tensor, own_share: tf.Tensor) -> tf.Tensor:
    return own_share * rows + (1 - own_share) * tf.reverse(rows, [0])
