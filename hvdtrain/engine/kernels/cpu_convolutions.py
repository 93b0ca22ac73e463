"""Computes convolutions on a CPU as matrix products, in the cases where that is faster than oneDNN."""

from collections.abc import Callable

import keras
import tensorflow as tf

from hvdtrain.engine.kernels import winograd
from hvdtrain.models.tensors import walk

_WIDE = 64 * 128  # channels x filters. With fewer, Winograd's transforms cost as much time as the method saves
_FEW_PIXELS = 4


def install_cpu_convolutions(model: keras.Model) -> None:
    for _, layer in walk(model):
        if type(layer) is not keras.layers.Conv2D or layer.data_format != "channels_last" or layer.groups > 1:
            continue
        if layer.kernel_size == layer.strides == (1, 1):
            layer.convolution_op = _pointwise
        elif layer.kernel_size == layer.strides and layer.padding == "valid":
            layer.convolution_op = _patchwise
        elif (
            (layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding) == ((3, 3), (1, 1), (1, 1), "same")
            and layer.kernel.shape[2] * layer.filters >= _WIDE
            and layer.compute_dtype == "float32"
        ):
            layer.convolution_op = lambda inputs, kernel: _wide_3x3(inputs, tf.convert_to_tensor(kernel))


def _pointwise(inputs: tf.Tensor, kernel: keras.Variable | tf.Tensor) -> tf.Tensor:
    """Computes a 1x1 convolution as a matrix product. oneDNN would reorder the kernel at every call."""
    channels, filters = kernel.shape[2:]
    return _as_images(tf.reshape(inputs, [-1, channels]) @ tf.reshape(kernel, [channels, filters]), inputs, filters)


def _patchwise(inputs: tf.Tensor, kernel: keras.Variable) -> tf.Tensor:
    """Computes a convolution over non-overlapping patches as a matrix product.

    For a ViT's 16x16 patches, oneDNN's kernel gradient takes longer than all the rest of the step."""
    height, width, channels, filters = kernel.shape
    count = tf.shape(inputs)[0]
    rows = tf.shape(inputs)[1] // height
    columns = tf.shape(inputs)[2] // width
    lines = tf.reshape(inputs[:, : rows * height, : columns * width], [count * rows, height, columns, width * channels])
    patches = tf.reshape(tf.transpose(lines, [0, 2, 1, 3]), [count, rows, columns, height * width * channels])
    return _pointwise(patches, tf.reshape(kernel, [1, 1, -1, filters]))


@tf.custom_gradient
def _wide_3x3(inputs: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
    operands = tf.stop_gradient(inputs), tf.stop_gradient(kernel)  # or the tape would differentiate _forward too
    return _forward(*operands), lambda upstream: _backward(*operands, upstream)


@tf.function(autograph=False)  # traced once for each width
def _forward(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.cond(_is_tiny(inputs), lambda: _pixel_by_pixel(inputs, kernel), lambda: winograd.convolve(inputs, kernel))


@tf.function(autograph=False)
def _backward(inputs: tf.Tensor, kernel: tf.Tensor, upstream: tf.Tensor) -> list[tf.Tensor]:
    def tiny() -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([inputs, kernel])
            outputs = _pixel_by_pixel(inputs, kernel)
        return tape.gradient(outputs, [inputs, kernel], upstream)

    return tf.cond(_is_tiny(inputs), tiny, lambda: winograd.gradients(inputs, kernel, upstream))


def _is_tiny(images: tf.Tensor) -> tf.Tensor:
    return tf.reduce_prod(tf.shape(images)[1:3]) <= _FEW_PIXELS


def _pixel_by_pixel(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolves tiny images with one matrix for each pair of pixels, so that no work is spent on padding.

    On a CPU with only AVX2, oneDNN uses its reference code for images that are smaller than the kernel, which takes a
    hundred times as long."""
    (count, height, width, _) = tf.unstack(tf.shape(inputs))
    (channels, filters) = kernel.shape[2:]
    pixels = height * width
    down, across = (tf.one_hot(it - it[:, None] + 1, 3) for it in (tf.range(pixels) // width, tf.range(pixels) % width))
    taps = tf.reshape(down[..., None] * across[..., None, :], [-1, 9])
    matrices = tf.reshape(taps @ tf.reshape(kernel, [9, -1]), [pixels, -1, filters])
    outputs = tf.reshape(inputs, [1, count, pixels * channels]) @ matrices
    return _as_images(tf.transpose(outputs, [1, 0, 2]), inputs, filters)


def _as_images(values: tf.Tensor, like: tf.Tensor, channels: int) -> tf.Tensor:
    images = tf.reshape(values, tf.concat([tf.shape(like)[:3], [channels]], 0))
    images.set_shape((*like.shape[:3], channels))
    return images
