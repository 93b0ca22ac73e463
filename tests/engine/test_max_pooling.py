import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.engine.kernels.max_pooling import install_pooling


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (2, 2), (3, 1), ((2, 3), (3, 1)), (5, 3)])
def test_outputs_and_gradients_are_those_of_the_stock_layer_with_ties_too(size, stride, padding):
    images = tf.constant(np.random.default_rng(0).integers(-4, 0, (2, 8, 7, 3)), tf.float32)
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.MaxPooling2D(size, stride, padding)])

    def outputs_and_gradient(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = model(images)
        upstream = tf.reshape(tf.range(tf.size(outputs), dtype=tf.float32), outputs.shape)
        return outputs, tape.gradient(outputs, images, upstream)

    expected = outputs_and_gradient(images)
    install_pooling(model, largest_window=25)
    function = tf.function(outputs_and_gradient, jit_compile=True, autograph=False)
    assert "MaxPool" not in {op.type for op in function.get_concrete_function(images).graph.get_operations()}
    for tensor, right in zip(function(images), expected, strict=True):
        np.testing.assert_array_equal(tensor, right)
