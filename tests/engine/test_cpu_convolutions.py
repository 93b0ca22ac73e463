import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.engine.kernels.cpu_convolutions import install_cpu_convolutions

SIZES = [(1, 1), (1, 4), (2, 2), (3, 1), (1, 5), (2, 3), (4, 4), (5, 9), (8, 7)]


def outputs_and_gradients(convolve, images, kernel, upstream):
    with tf.GradientTape() as tape:
        tape.watch([images, kernel])
        outputs = convolve(images, kernel)
    return [outputs, *tape.gradient(outputs, [images, kernel], upstream)]


def installed(size=3, dtype="float32", **options):
    layer = keras.layers.Conv2D(136, size, **{"padding": "same", "dtype": dtype, **options})
    install_cpu_convolutions(keras.Sequential([keras.Input((None, None, 128)), layer]))
    return layer


@pytest.mark.parametrize("size", [1, 3])
def test_one_graph_matches_a_float64_convolution_at_every_image_size(size):
    layer = installed(size)
    random = np.random.default_rng(0)
    assert "convolution_op" in vars(layer)
    shapes = [(None, None, None, 128), layer.kernel.shape, (None, None, None, 136)]
    ours = tf.function(
        lambda *tensors: outputs_and_gradients(layer.convolution_op, *tensors),
        input_signature=[tf.TensorSpec(shape) for shape in shapes],
    )
    for height, width in SIZES:
        shapes = [(3, height, width, 128), layer.kernel.shape, (3, height, width, 136)]
        tensors = [tf.constant(random.normal(size=shape)) for shape in shapes]
        expected = outputs_and_gradients(lambda images, kernel: tf.nn.conv2d(images, kernel, 1, "SAME"), *tensors)
        for own, exact in zip(ours(*(tf.cast(it, tf.float32) for it in tensors)), expected, strict=True):
            np.testing.assert_allclose(own, exact, atol=2e-5 * np.abs(exact).max())


@pytest.mark.parametrize(
    "options", [{"strides": 2}, {"dilation_rate": 2}, {"padding": "valid"}, {"groups": 2}, {"dtype": "mixed_bfloat16"}]
)
def test_other_convolutions_stay_stock(options):
    assert "convolution_op" not in vars(installed(**options))
