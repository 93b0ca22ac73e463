"""RandAugment's operations and random erasing for a whole batch, as TensorFlow code for XLA to fuse.

One program serves the whole batch, so every operation is computed for every image, and each image keeps the result of
the operation chosen for it. `levels` are float32 pixel values from 0 to 255, of shape (images, height, width, 3). An
operation's arguments have the shape (images, 1, 1, 1)."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvdtrain.input.augmentation import operations as op
from hvdtrain.input.augmentation.erasing import NOISE
from hvdtrain.input.augmentation.randaugment import affine_on_mean
from hvdtrain.input.randomness import GOLDEN, MIX_ROUNDS

MOST_ARGUMENTS = 6

HostFunction = Callable[..., np.ndarray]


def operate(functions: Sequence[HostFunction], images: tf.Tensor, orders: tf.Tensor) -> tf.Tensor:
    """Applies one operation to each uint8 image. Its row of `orders` is an index into `functions`, then the arguments.

    Any other index leaves the image as it is."""
    choice, *arguments = tf.unstack(orders[:, :, None, None, None], axis=1)
    levels = tf.cast(images, tf.float32)
    result = levels
    for index, function in enumerate(functions):
        is_chosen = choice == index
        operated = _equalize(levels, is_chosen) if function is op.equalize else _ON_DEVICE[function](levels, *arguments)
        result = tf.where(is_chosen, operated, result)
    return tf.cast(tf.clip_by_value(result, 0, 255), tf.uint8)  # truncates, as the host's lookup tables do


def erase(images: tf.Tensor, erasures: tf.Tensor) -> tf.Tensor:
    """Fills a box in each uint8 image with exactly the noise that the host would use.

    Each row of `erasures` is a result of `erasing.drawn_erasure`."""
    key, *box = tf.unstack(erasures[:, :, None, None, None], axis=1)
    top, left, height, width = (tf.cast(it, tf.int32) for it in box)
    y = tf.range(images.shape[1])[:, None, None] - top
    x = tf.range(images.shape[2])[:, None] - left
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    uniform = _random_bytes(tf.bitcast(key, tf.uint64), tf.cast(3 * (y * width + x) + tf.range(3), tf.uint64))
    noise = tf.gather(NOISE.clip(0, 255).astype(np.uint8).ravel(), 3 * uniform + tf.range(3))
    return tf.where(is_inside, noise, images)


def _random_bytes(key: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Returns the bytes that `randomness.random_bytes` has at these positions."""

    def shifted(values: tf.Tensor, bits: int | tf.Tensor) -> tf.Tensor:
        return tf.bitwise.right_shift(values, tf.cast(bits, tf.uint64))

    words = key + shifted(positions, 3) * GOLDEN
    words ^= shifted(words, 30)
    for factor, shift in MIX_ROUNDS:
        words *= np.uint64(factor)
        words ^= shifted(words, shift)
    return tf.cast(shifted(words, 8 * (positions & 7)) & 255, tf.int32)


def _autocontrast(levels: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    darkest = tf.reduce_min(levels, (1, 2), keepdims=True)
    span = tf.reduce_max(levels, (1, 2), keepdims=True) - darkest
    return tf.where(span > 0, (levels - darkest) * 255 / tf.maximum(span, 1) + _AGAINST_ROUNDING, levels)


def _equalize(levels: tf.Tensor, is_chosen: tf.Tensor) -> tf.Tensor:
    """Equalises the histogram of each channel of the images for which `is_chosen` is true.

    The other images' pixels are not counted, since a histogram costs an atomic addition for each pixel."""
    count = levels.shape[0]
    bins = tf.cast(levels, tf.int32) + 256 * tf.reshape(tf.range(3 * count), [count, 1, 1, 3])
    counted = tf.where(is_chosen, bins, -1)
    counts = tf.reshape(tf.math.unsorted_segment_sum(tf.ones_like(bins), counted, 3 * count * 256), [-1, 256])
    darker = tf.cumsum(counts, axis=1, exclusive=True)
    step = tf.reduce_max(tf.where(counts > 0, darker, 0), axis=1, keepdims=True) // 255
    tables = tf.where(step > 0, (darker + step // 2) // tf.maximum(step, 1), tf.range(256))
    return tf.cast(tf.gather(tf.reshape(tables, [-1]), bins), tf.float32)


def _grey(levels: tf.Tensor) -> tf.Tensor:
    return tf.add_n([share * levels[..., channel, None] for channel, share in enumerate(op.LUMA.tolist())])


def _contrast(levels: tf.Tensor, factor: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    mean = tf.round(_grey(tf.reduce_mean(levels, (1, 2), keepdims=True)))
    return mean + factor * (levels - mean)


def _sharpness(levels: tf.Tensor, factor: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    _, height, width, _ = levels.shape
    padded = tf.pad(levels, [[0, 0], [1, 1], [1, 1], [0, 0]])
    blurred = tf.round(tf.add_n([padded[:, y : y + height, x : x + width] for y, x in np.ndindex(3, 3)]) / 9)
    y = tf.range(height)[:, None, None]
    x = tf.range(width)[:, None]
    is_inside = (y > 0) & (y < height - 1) & (x > 0) & (x < width - 1)
    return tf.where(is_inside, tf.round(levels + (1 - factor) * 9 / 13 * (blurred - levels)), levels)


def _affine(fill: op.Colour, levels: tf.Tensor, *matrix: tf.Tensor) -> tf.Tensor:
    count, height, width, _ = levels.shape
    a, b, c, d, e, f = matrix
    from_centre_y = tf.range(height, dtype=tf.float32)[:, None, None] - (height - 1) / 2
    from_centre_x = tf.range(width, dtype=tf.float32)[:, None] - (width - 1) / 2
    x = a * from_centre_x + b * from_centre_y + c + (width - 1) / 2
    y = d * from_centre_x + e * from_centre_y + f + (height - 1) / 2
    pixels = tf.reshape(tf.cast(levels, tf.uint8), [-1, 3])
    first_row = height * tf.range(count)[:, None, None, None]

    def share_of(row: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        place = (first_row + tf.cast(row, tf.int32)) * width + tf.cast(column, tf.int32)
        read = tf.cast(tf.gather(pixels, tf.where(is_inside, place, 0)[..., 0]), tf.float32)
        return (1 - abs(y - row)) * (1 - abs(x - column)) * tf.where(is_inside, read, np.array(fill, np.float32))

    return tf.round(tf.add_n([share_of(tf.floor(y) + down, tf.floor(x) + right) for down, right in np.ndindex(2, 2)]))


_AGAINST_ROUNDING = 1e-3  # a GPU's division is approximate, and 254.99998 would be truncated
_ON_DEVICE: dict[HostFunction, Callable[..., tf.Tensor]] = {
    np.asarray: lambda levels, *_: levels,
    np.invert: lambda levels, *_: 255 - levels,
    op.autocontrast: _autocontrast,
    op.solarize: lambda levels, threshold, *_: tf.where(levels < threshold, levels, 255 - levels),
    op.posterize: lambda levels, bits, *_: levels - levels % tf.round(2**bits),
    op.brighten_shadows: lambda levels, added, *_: tf.where(levels < 128, levels + added, levels),
    op.brightness: lambda levels, factor, *_: factor * levels,
    op.contrast: _contrast,
    op.saturation: lambda levels, factor, *_: tf.round(factor * levels + (1 - factor) * _grey(levels)),
    op.sharpness: _sharpness,
    op.affine: functools.partial(_affine, op.GREY),
    affine_on_mean: functools.partial(_affine, op.IMAGENET_MEAN),
}
