import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.cluster.devices import Device
from hvdtrain.engine import kernels
from hvdtrain.engine.kernels.cpu_transformers import install_cpu_transformer_layers
from hvdtrain.models.convnext import ConvNeXt
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.vit import ViT

MODELS = {
    "vit": ViT(depth=2, width=24, heads=3, patch=4, layer_scale=0.5),
    "convnext": ConvNeXt(depths=(1, 1), widths=(8, 16)),
}
SLOW_OPERATIONS = {"Conv2DBackpropFilter", "Erfc"}


def traced(model):
    @tf.function(input_signature=[tf.TensorSpec((None, None, None, 3))], autograph=False)
    def logits_and_gradients(images):
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_sum(tf.sin(logits))
        return [logits, *tape.gradient(loss, model.trainable_variables)]

    return logits_and_gradients.get_concrete_function()


def operations(function):
    return {it.type for it in function.graph.get_operations()}


@pytest.mark.parametrize("name", MODELS)
def test_one_graph_matches_stock_keras_at_every_image_size(name):
    model = MODELS[name].build(ModelSpec(name, tuple("abcde")))
    random = np.random.default_rng(0)
    model.set_weights([random.normal(scale=0.5, size=it.shape) for it in model.weights])
    stock = traced(model)
    description = model.to_json()
    kernels.install(model, name, Device(False, 1), xla=False)
    ours = traced(model)
    assert operations(stock) >= SLOW_OPERATIONS
    assert not operations(ours) & SLOW_OPERATIONS
    assert model.to_json() == description
    for height, width in [(8, 8), (16, 24), (19, 14)]:  # the last leaves pixels over
        images = tf.constant(random.normal(size=(3, height, width, 3)), tf.float32)
        for own, expected in zip(ours(images), stock(images), strict=True):
            np.testing.assert_allclose(own, expected, atol=2e-4 * np.abs(expected).max() + 1e-6)


@pytest.mark.parametrize("options", [{"axis": 1}, {"axis": [1, 2]}, {"center": False}, {"scale": False}])
def test_other_layer_norms_keep_their_results(options):
    model = keras.Sequential([keras.Input((4, 6)), keras.layers.LayerNormalization(**options)])
    inputs = np.random.default_rng(0).normal(size=(2, 4, 6))
    expected = model(inputs)
    install_cpu_transformer_layers(model)
    np.testing.assert_array_equal(model(inputs), expected)
