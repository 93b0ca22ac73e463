"""ReLU with a gradient for which XLA moves fewer bytes, since memory traffic bounds most of a ResNet's step."""

from collections.abc import Callable

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from hvdtrain.models.tensors import walk

_PIXELS = (0, 1, 2)


def install_lean_relus(model: keras.Model) -> None:
    """Replaces plain ReLU layers with the version that moves fewer bytes. Only for use under XLA."""
    for _, layer in walk(model):
        if (
            type(layer) is keras.layers.ReLU
            and layer.max_value is None
            and not (layer.negative_slope or layer.threshold)
        ):
            layer.call = _relu


def _relu(inputs: tf.Tensor) -> tf.Tensor:
    source = inputs.op if tf.is_symbolic_tensor(inputs) else None
    if source is not None and source.type == "FusedBatchNormV3" and source.get_attr("is_training"):
        return _relu_of_batch_norm(source)
    if source is not None and source.type == "AddV2":
        return _relu_of_sum(inputs)
    return tf.nn.relu(inputs)


@tf.custom_gradient
def _relu_of_sum(inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Applies ReLU to a sum, and computes the gradient's mask from the output.

    Without the barrier, XLA would read both terms of the sum again to compute the mask."""
    (outputs,) = xla.optimization_barrier(tf.nn.relu(inputs))
    return outputs, lambda upstream: tf.where(outputs > 0, upstream, tf.zeros_like(upstream))


def _relu_of_batch_norm(batch_norm: tf.Operation) -> tf.Tensor:
    """Applies ReLU after batch norm with one combined gradient, so that the gradient between them is never stored.

    Batch norm's gradient takes two passes, one for its sums and one for the result. Each pass computes the ReLU mask
    from inputs that it reads anyway. The passes use different expressions for the mask, because otherwise XLA would
    merge the two and store the result."""
    normalised, mean, unbiased_variance, *_ = batch_norm.outputs

    @tf.custom_gradient
    def both(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tuple[tf.Tensor, ...]]]:
        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            count = x.shape[:3].num_elements()
            inverse_std = tf.math.rsqrt(unbiased_variance * ((count - 1) / count) + batch_norm.get_attr("epsilon"))
            centred = tf.cast(x, tf.float32) - mean
            masked = tf.cast(tf.where(normalised > 0, upstream, tf.zeros_like(upstream)), tf.float32)
            of_beta = tf.reduce_sum(masked, _PIXELS)
            of_gamma = tf.reduce_sum(masked * centred, _PIXELS) * inverse_std
            masked = tf.where(centred * (gamma * inverse_std) + beta > 0, tf.cast(upstream, tf.float32), 0.0)
            of_x = gamma * inverse_std * (masked - of_beta / count - centred * (of_gamma * inverse_std / count))
            return tf.cast(of_x, x.dtype), of_gamma, of_beta

        return tf.nn.relu(normalised), gradient

    return both(*batch_norm.inputs[:3])
