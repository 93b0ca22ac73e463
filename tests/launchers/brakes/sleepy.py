"""A model that sleeps for each sample, so that ranks which share a core do not slow each other."""

import os
import time
from pathlib import Path

import keras
import tensorflow as tf


def _sleep(count):
    brake = Path(os.environ["HVDTRAIN_TEST_BRAKES"]) / "seconds-a-sample"
    time.sleep(count * float((brake.exists() and brake.read_text()) or 0))
    return count


class Sleep(keras.layers.Layer):
    def call(self, inputs, training=False):
        if not training:
            return inputs
        with tf.control_dependencies([tf.numpy_function(_sleep, [tf.shape(inputs)[0]], tf.int32)]):
            return tf.identity(inputs)


def model(classes):
    layers = [Sleep(), keras.layers.Dense(16, "tanh"), keras.layers.Dropout(0, name="head_dropout")]
    return keras.Sequential([keras.Input((8,)), *layers, keras.layers.Dense(classes)])
