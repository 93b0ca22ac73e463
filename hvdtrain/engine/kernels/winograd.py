"""A 3x3 "same" convolution by Winograd's F(4x4, 3x3) (Lavin and Gray 2016), with a quarter of the multiplications.

It uses only row gathers and matrix products, so one graph works for every image size. Tiles and patches are stacks of
shape (positions in a tile, tiles, channels). Its rounding error is too large for any precision below float32."""

import numpy as np
import tensorflow as tf

_TILE = 4
_POINTS = [0, 1, -1, 2, -0.5]  # and infinity


def _evaluation(coefficients: int) -> np.ndarray:
    """Returns the matrix that maps a polynomial's coefficients to its values at `_POINTS` and infinity."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _in_two_dimensions(matrix: np.ndarray) -> np.ndarray:
    return np.kron(matrix, matrix).astype(np.float32)


_OF_TILE = _in_two_dimensions(_evaluation(_TILE))
_OF_KERNEL = _in_two_dimensions(_evaluation(3))
_OF_PATCH = _in_two_dimensions(np.linalg.inv(_evaluation(_TILE + 2)).T)


def convolve(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    products = _transform(_OF_PATCH, _cut(images, margin=1)) @ _filters(kernel)
    return _paste(_transform(_OF_TILE.T, products), like=images)


def gradients(images: tf.Tensor, kernel: tf.Tensor, upstream: tf.Tensor) -> list[tf.Tensor]:
    patches = _transform(_OF_PATCH, _cut(images, margin=1))
    tiles = _transform(_OF_TILE, _cut(upstream, margin=0))
    of_kernel = _transform(_OF_KERNEL.T, tf.matmul(patches, tiles, transpose_a=True))
    # The images' gradient is a convolution with the flipped kernel. Flipping the patches and tiles instead costs
    # nothing.
    turned = _transform(_OF_PATCH[:, ::-1], _cut(upstream, margin=1))
    of_images = _transform(_OF_TILE.T[::-1], tf.matmul(turned, _filters(kernel), transpose_b=True))
    return [_paste(of_images, like=images), tf.reshape(of_kernel, kernel.shape)]


def _filters(kernel: tf.Tensor) -> tf.Tensor:
    return _transform(_OF_KERNEL, tf.reshape(kernel, [9, *kernel.shape[2:]]))


def _transform(matrix: np.ndarray, stack: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.matmul(matrix, tf.reshape(stack, [matrix.shape[1], -1])), [len(matrix), -1, stack.shape[-1]])


def _cut(images: tf.Tensor, margin: int) -> tf.Tensor:
    _, height, width, _ = tf.unstack(tf.shape(images))
    padded = tf.pad(images, [[0, 0], [margin, margin + -height % _TILE], [margin, margin + -width % _TILE], [0, 0]])
    places = _numbered(tf.shape(padded)[:3])
    side = _TILE + 2 * margin
    corners = tf.reshape(places[:, :height:_TILE, :width:_TILE], [1, -1])
    return tf.gather(tf.reshape(padded, [-1, images.shape[-1]]), tf.reshape(places[0, :side, :side], [-1, 1]) + corners)


def _paste(tiles: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    count, height, width, _ = tf.unstack(tf.shape(like))
    down = -(-height // _TILE)
    across = -(-width // _TILE)
    places = tf.batch_to_space(_numbered([_TILE**2 * count, down, across]), [_TILE, _TILE], [[0, 0], [0, 0]])
    pasted = tf.gather(tf.reshape(tiles, [-1, tiles.shape[-1]]), places[:, :height, :width])
    pasted.set_shape((*like.shape[:3], tiles.shape[-1]))
    return pasted


def _numbered(shape: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.range(tf.reduce_prod(shape)), shape)
