"""How evaluation, prediction and the exported model all crop and resize an image."""

from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.strategy.table import View

_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic"}
# The aspect ratios of rectangular validation. The list is short so that XLA compiles few programs, and fixed so that
# an image's shape does not depend on the other images in its batch.
RECT_ASPECTS = np.array([2 / 3, 3 / 4, 1, 4 / 3, 3 / 2])


def output_sizes(view: View, sizes: np.ndarray) -> np.ndarray:
    """Returns the height and width at which each image is given to the model."""
    if view.crop != "rect":
        return np.broadcast_to(np.array(view.image_size, np.int32), sizes.shape)
    nearest = np.abs(np.log(sizes[:, 1:] / sizes[:, :1] / RECT_ASPECTS)).argmin(axis=1)
    stretch = np.stack([1 / RECT_ASPECTS, RECT_ASPECTS], axis=1).clip(1)[nearest]
    longer = (np.array(view.image_size) * stretch / 8).round() * 8
    return np.where(stretch > 1, longer.clip(view.image_size), view.image_size).astype(np.int32)


def crop_and_resize(view: View, image: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Crops the centre of a uint8 image and scales it to `size`, with antialiasing."""
    source = tf.cast(tf.shape(image)[:2], tf.float32)
    target = tf.constant(size, tf.float32)
    scale = target / source / view.crop_fraction
    if view.crop != "squash":
        scale = tf.fill([2], tf.reduce_max(scale))
    if view.crop != "snapped":
        scaled = _resampled(view, image, size, scale, (target - source * scale) / 2)
        return tf.ensure_shape(scaled, (*size, 3))
    # The small margin stops a rounding error from taking a pixel off a side whose length is a whole number.
    whole = tf.floor(source * scale * (1 + 3e-7))
    down, across = tf.unstack(whole / source)
    top, left = tf.unstack((whole - target) // 2)
    # Pillow resizes the rows first, and rounds them to bytes. That rounding alone changes one answer in a hundred.
    rows = _resampled(view, image, (tf.shape(image)[0], size[1]), (1.0, across), (0.0, -left))
    return tf.ensure_shape(_resampled(view, rows, size, (down, 1.0), (-top, 0.0)), (*size, 3))


def _resampled(view: View, image: tf.Tensor, size: Any, scale: Any, translation: Any) -> tf.Tensor:
    scaled = tf.raw_ops.ScaleAndTranslate(
        images=image[None],
        size=size,
        scale=scale,
        translation=translation,
        kernel_type=_KERNELS[view.interpolation],
        antialias=True,
    )
    return tf.saturate_cast(scaled[0] + 0.5, tf.uint8)
