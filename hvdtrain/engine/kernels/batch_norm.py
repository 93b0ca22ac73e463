"""Batch norm as one fused kernel, or with its statistics summed over the ranks."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from hvdtrain.models.tensors import walk

Allreduce = Callable[[tf.Tensor, str], tf.Tensor]


def install_batch_norm(model: keras.Model, synchronise: Allreduce | None, fuse_inference: bool) -> None:
    """Gives the model's batch-norm layers the fused kernel, or the synchronised kernel if `synchronise` is given.

    Set `fuse_inference` only for models that are known to use ReLU. On a CPU, TensorFlow would also fold a tanh or a
    sigmoid into the fused operation, and then fail because it has no kernel for that."""
    for number, (_, layer) in enumerate(walk(model)):
        if type(layer) is keras.layers.BatchNormalization and layer.axis in (-1, layer.input_spec.ndim - 1):
            if synchronise:
                total = functools.partial(_differentiable_sum, synchronise, f"batch_norm_{number}")
                layer.call = functools.partial(_synchronised_batch_norm, layer, total)
            elif layer.input_spec.ndim == 4 and not getattr(layer, "renorm", False):
                layer.call = functools.partial(_fused_batch_norm, layer, fuse_inference)


def _fused_batch_norm(
    layer: keras.layers.BatchNormalization,
    fuse_inference: bool,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: None = None,
) -> tf.Tensor:
    """Runs batch norm as one cuDNN or oneDNN kernel. Keras would cast to float32 and compute the moments separately."""
    learns = bool(training and layer.trainable)
    if not (learns or fuse_inference):
        return keras.layers.BatchNormalization.call(layer, inputs, training=False)
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones(layer.moving_mean.shape),
        offset=layer.beta.value if layer.center else tf.zeros(layer.moving_mean.shape),
        mean=[] if learns else layer.moving_mean.value,
        variance=[] if learns else layer.moving_variance.value,
        epsilon=layer.epsilon,
        is_training=learns,
    )
    if learns:
        _move_statistics(layer, mean, variance)
    return outputs


def _synchronised_batch_norm(
    layer: keras.layers.BatchNormalization,
    total: Callable[[tf.Tensor], tf.Tensor],
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: None = None,
) -> tf.Tensor:
    if not (training and layer.trainable):
        return keras.layers.BatchNormalization.call(layer, inputs, training=False)
    x = tf.cast(inputs, tf.float32)
    channels = inputs.shape[-1]
    rows = tf.reshape(x, [-1, channels])
    own = [tf.reduce_sum(rows, 0), tf.reduce_sum(rows * rows, 0), tf.cast(tf.shape(rows)[:1], tf.float32)]
    sums, squares, count = tf.split(total(tf.concat(own, 0)), [channels, channels, 1])
    mean = sums / count
    variance = tf.maximum(squares / count - mean * mean, 0)
    _move_statistics(layer, mean, variance * count / tf.maximum(count - 1, 1))
    offset = layer.beta.value if layer.center else None
    scale = layer.gamma.value if layer.scale else None
    return tf.cast(tf.nn.batch_normalization(x, mean, variance, offset, scale, layer.epsilon), inputs.dtype)


def _differentiable_sum(allreduce: Allreduce, name: str, tensor: tf.Tensor) -> tf.Tensor:
    """Sums a tensor over the ranks, with a gradient allreduce that has a fixed name.

    Horovod's own gradient takes its name from the graph, which differs between ranks with unequal micro-batches."""

    @tf.custom_gradient
    def total(own: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return allreduce(own, name), lambda upstream: allreduce(upstream, f"{name}_gradient")

    return total(tensor)


def _move_statistics(layer: keras.layers.BatchNormalization, mean: tf.Tensor, variance: tf.Tensor) -> None:
    for moving, current in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving.value + (1 - layer.momentum) * (current - moving.value))
