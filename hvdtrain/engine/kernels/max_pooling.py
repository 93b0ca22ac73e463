"""Max pooling for XLA that stores the position of each maximum and computes the gradient from it.

The usual gradient searches each window again and then scatters. That moves three times as many bytes and is not
deterministic."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from hvdtrain.models.tensors import walk

Pair = tuple[int, int]


def install_pooling(model: keras.Model, largest_window: float) -> None:
    """Replaces max pooling layers whose window has at most `largest_window` pixels.

    The limit exists because the compiled program grows with the number of pixels in a window."""
    for _, layer in walk(model):
        is_plain = type(layer) is keras.layers.MaxPooling2D and layer.data_format == "channels_last"
        if is_plain and math.prod(layer.pool_size) <= largest_window:
            layer.call = functools.partial(_padded_and_pooled, layer)


def _padded_and_pooled(layer: keras.layers.MaxPooling2D, inputs: tf.Tensor) -> tf.Tensor:
    """Applies the layer's padding and pools. This relies on static shapes, which are always known under XLA."""
    if layer.padding == "same":
        axes = zip(inputs.shape[1:3], layer.pool_size, layer.strides, strict=True)
        missing = [max((math.ceil(side / stride) - 1) * stride + size - side, 0) for side, size, stride in axes]
        margins = [[0, 0], *([count // 2, count - count // 2] for count in missing), [0, 0]]
        inputs = tf.pad(inputs, margins, constant_values=tf.constant(-math.inf, inputs.dtype))
    return tf.custom_gradient(lambda it: _pooled(layer.pool_size, layer.strides, it))(inputs)


def _pooled(window: Pair, strides: Pair, inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Returns the maxima and their gradient function. In a tie, the first value gets the gradient, as usual."""
    rows, columns = np.subtract(inputs.shape[1:3], window) + 1
    shifts = [inputs[:, y : y + rows : strides[0], x : x + columns : strides[1]] for y, x in np.ndindex(*window)]
    largest = shifts[0]
    places = tf.zeros_like(largest, tf.int8 if len(shifts) < 128 else tf.int32)
    for place, shift in enumerate(shifts[1:], 1):
        places = tf.where(shift > largest, tf.constant(place, places.dtype), places)
        largest = tf.maximum(largest, shift)
    largest, places = xla.optimization_barrier(largest, places)  # or XLA would search again in the backward pass
    return largest, functools.partial(_spread, window, strides, inputs.shape, places)


def _spread(window: Pair, strides: Pair, shape: tf.TensorShape, places: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """Returns the input's gradient. Each pixel sums the gradients of the windows in which it was the maximum.

    The input is treated as tiles of one stride by one stride. One window starts in each tile, and extends into the next
    few tiles."""
    tiles = -(-np.array(shape[1:3]) // strides)
    total = 0
    for reach in np.ndindex(*-(-np.array(window) // strides)):
        margins = [[0, 0], *zip(reach, tiles - upstream.shape[1:3] - reach, strict=True), [0, 0]]
        chosen, given = (tf.pad(it, margins)[:, :, None, :, None] for it in (places, upstream))
        y, x = np.indices(strides) + np.multiply(reach, strides)[:, None, None]
        own_places = np.where((y < window[0]) & (x < window[1]), y * window[1] + x, -1)[:, None, :, None]
        total += tf.where(chosen == tf.constant(own_places, places.dtype), given, tf.zeros([], given.dtype))
    return tf.reshape(total, [shape[0], *(tiles * strides), shape[3]])[:, : shape[1], : shape[2]]
