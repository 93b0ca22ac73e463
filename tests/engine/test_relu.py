import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from hvdtrain.engine.kernels.batch_norm import install_batch_norm
from hvdtrain.engine.kernels.relu import install_lean_relus


@pytest.mark.parametrize(("training", "shape"), [(True, (4, 3, 5)), (True, (2, 1, 1)), (False, (4, 3, 5))])
def test_outputs_and_gradients_are_those_of_the_stock_layers(training, shape):
    """The first batch norm has a second user, and the last ReLU is not a plain one."""
    random = np.random.default_rng(0)
    images = keras.Input((None, None, 3))
    normalised = layers.BatchNormalization()(layers.Conv2D(6, 1)(images))
    x = layers.BatchNormalization(center=False)(layers.Conv2D(6, 1)(layers.ReLU()(normalised)))
    x = layers.ReLU()(layers.Add()([layers.ReLU()(x), normalised]))
    model = keras.Model(images, layers.ReLU(max_value=0.5)(layers.BatchNormalization()(x)))
    for variable in model.trainable_variables:
        variable.assign(random.normal(size=variable.shape))
    inputs = tf.constant(random.normal(size=(*shape, 3)), tf.float32)
    upstream = tf.constant(random.normal(size=(*shape, 6)), tf.float32)

    def results(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = model(inputs, training=training)
        return [outputs, *tape.gradient(outputs, [inputs, *model.trainable_variables], upstream)]

    expected = results(inputs)
    install_batch_norm(model, None, fuse_inference=True)
    install_lean_relus(model)
    function = tf.function(results, jit_compile=True, autograph=False)
    operations = [op.type for op in function.get_concrete_function(inputs).graph.get_operations()]
    assert operations.count("ReluGrad") == (1 if training else 3)
    for tensor, right in zip(function(inputs), expected, strict=True):
        np.testing.assert_allclose(tensor, right, rtol=1e-3, atol=1e-3)
