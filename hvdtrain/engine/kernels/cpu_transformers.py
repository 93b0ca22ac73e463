"""CPU versions of attention, layer norm and GELU that make fewer passes over memory. Nothing fuses them on a CPU."""

import functools
import math
from collections.abc import Callable

import keras
import tensorflow as tf

from hvdtrain.models.tensors import walk
from hvdtrain.models.vit import attention_cores


def install_cpu_transformer_layers(model: keras.Model) -> None:
    for core in attention_cores(model):
        core.call = lambda inputs, **_: _attention(*inputs)
    for _, layer in walk(model):
        if layer.compute_dtype != "float32":
            continue
        if type(layer) is keras.layers.Dense and layer.activation is keras.activations.gelu and layer.use_bias:
            layer.call = functools.partial(_dense_gelu, layer)
        elif type(layer) is keras.layers.LayerNormalization and len(layer.weights) == 2:
            layer.call = functools.partial(_layer_norm, layer)


def _attention(*inputs: tf.Tensor) -> tf.Tensor:
    """Computes attention with `matmul`. Keras uses einsum, which oneDNN runs many times slower."""
    queries, keys, values = (tf.transpose(it, [0, 2, 1, 3]) for it in inputs)
    scores = tf.matmul(queries * queries.shape[-1] ** -0.5, keys, transpose_b=True)
    weights = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32)), values.dtype)
    return tf.transpose(weights @ values, [0, 2, 1, 3])


def _dense_gelu(layer: keras.layers.Dense, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    return _gelu(tf.nn.bias_add(keras.ops.matmul(inputs, layer.kernel), layer.bias.value))


@tf.custom_gradient
def _gelu(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    share = 0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5))
    return x * share, lambda upstream: upstream * (share + x * tf.exp(-0.5 * tf.square(x) - math.log(2 * math.pi) / 2))


def _layer_norm(layer: keras.layers.LayerNormalization, inputs: tf.Tensor) -> tf.Tensor:
    if layer.axis != [inputs.shape.rank - 1]:
        return keras.layers.LayerNormalization.call(layer, inputs)

    @tf.custom_gradient
    def standardise(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        centred = x - _mean(x)
        scale = tf.math.rsqrt(_mean(tf.square(centred)) + layer.epsilon)
        outputs = centred * scale
        return outputs, lambda upstream: (upstream - _mean(upstream) - outputs * _mean(upstream * outputs)) * scale

    return tf.nn.bias_add(standardise(inputs) * layer.gamma.value, layer.beta.value)


def _mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)
