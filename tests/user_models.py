"""Models as users write them: with Keras's automatic names, and in each of its three styles."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow.python.framework.config import is_op_determinism_enabled


def hook():
    """Replaced by tests/faults.py. A true result makes the activations infinite."""
    return False


def small(classes, first=None, width=8):
    images = keras.Input((None, None, 3))
    x = first(images) if first else images
    for stride in (1, 2, 1):
        x = layers.Conv2D(width, 3, stride, "same", use_bias=False)(x)
        x = layers.Activation("tanh")(layers.BatchNormalization(momentum=0.7)(x))
    x = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(images, layers.Dense(classes)(x))


def with_hook(classes):
    def call_hook(x):
        factor = tf.numpy_function(lambda: np.float32(np.inf if hook() else 1), [], tf.float32)
        return x * tf.cast(tf.ensure_shape(factor, []), x.dtype)

    return small(classes, layers.Lambda(call_hook, output_shape=lambda shape: shape))


def greedy(classes, pixels):
    """Asks for more memory than any machine has once a batch holds more than `pixels` pixels."""

    def allocate(x):
        side = tf.where(tf.size(x) > 3 * pixels, 2**23, 1)
        return x + 0 * tf.reduce_max(tf.fill([side, side], x[0, 0, 0, 0]))

    return small(classes, layers.Lambda(allocate, output_shape=lambda shape: shape))


def fussy(classes, pixels):
    """As `greedy`, without the ten seconds for which TensorFlow's allocator keeps trying."""

    def refuse(size):
        if size > 3 * pixels:
            raise MemoryError
        return np.float32(0)

    def check(x):
        return x + tf.ensure_shape(tf.numpy_function(refuse, [tf.size(x)], tf.float32), [])

    return small(classes, layers.Lambda(check, output_shape=lambda shape: shape))


def only_deterministic(classes):
    assert is_op_determinism_enabled()
    return small(classes, keras.Sequential([layers.Conv2D(4, 1), layers.MaxPooling2D(3, 2)]))


def without_dropout(classes):
    return keras.Sequential(
        [
            keras.Input((None, None, 3)),
            layers.Conv2D(8, 3, use_bias=False),
            layers.BatchNormalization(momentum=0.7),
            layers.Activation("tanh"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(classes),
        ]
    )


def fixed_size(classes, activation=None, l2=0.0):
    dense = layers.Dense(classes, activation, kernel_regularizer=keras.regularizers.L2(l2))
    return keras.Sequential([keras.Input((12, 12, 3)), layers.Flatten(), dense])


class Subclassed(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.conv = layers.Conv2D(4, 1)
        self.pool = layers.GlobalMaxPooling2D()
        self.dense = layers.Dense(classes)

    def call(self, images):
        features = self.pool(self.conv(images))
        if tf.reduce_max(features) > 1e6:  # Python control flow on a tensor
            features = features / 2
        return self.dense(features)


seen = []


def spy(classes):
    """Notes in `seen` every batch that reaches it."""

    def note(x):
        if tf.executing_eagerly():  # the model's fingerprint, and no batch
            return x
        with tf.control_dependencies([tf.numpy_function(lambda batch: seen.append(batch.copy()) or 0, [x], tf.int64)]):
            return tf.identity(x)

    first = layers.Lambda(note, output_shape=lambda shape: shape)
    return keras.Sequential([keras.Input((None, None, 3)), first, layers.GlobalMaxPooling2D(), layers.Dense(classes)])
