"""Batch norm's forward pass in training as XLA loops. With many channels, oneDNN takes two to four times as long."""

from collections.abc import Callable

import tensorflow as tf

MIN_CHANNELS = 256  # with fewer, the gain does not pay for compiling each shape

_IMAGES, _CHANNELS = tf.TensorSpec([None] * 4), tf.TensorSpec([None])
_PIXELS = (0, 1, 2)


def cpu_batch_norm(images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float) -> list[tf.Tensor]:
    """As FusedBatchNormV3 in float32: the outputs, the mean and the unbiased variance."""

    @tf.custom_gradient
    def normalise(*operands: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        images, scale, offset = map(tf.stop_gradient, operands)  # or the tape would differentiate _forward too
        outputs, mean, variance, unbiased = _forward(images, scale, offset, epsilon)
        outputs.set_shape(images.shape)

        def gradients(upstream: tf.Tensor, *of_statistics: tf.Tensor) -> list[tf.Tensor]:
            saved = {"reserve_space_1": mean, "reserve_space_2": variance, "reserve_space_3": tf.zeros(0)}
            return tf.raw_ops.FusedBatchNormGradV3(
                y_backprop=upstream, x=images, scale=scale, epsilon=epsilon, is_training=True, **saved
            )[:3]

        return [outputs, mean, unbiased], gradients

    return normalise(images, scale, offset)


@tf.function(jit_compile=True, autograph=False, input_signature=[_IMAGES, _CHANNELS, _CHANNELS, tf.TensorSpec([])])
def _forward(images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: tf.Tensor) -> list[tf.Tensor]:
    count = tf.cast(tf.reduce_prod(tf.shape(images)[:3]), tf.float32)
    mean = tf.reduce_mean(images, _PIXELS)
    variance = tf.reduce_mean(tf.square(images - mean), _PIXELS)
    factor = scale * tf.math.rsqrt(variance + epsilon)
    return [images * factor + (offset - mean * factor), mean, variance, variance * count / tf.maximum(count - 1, 1)]
