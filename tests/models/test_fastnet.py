"""The whitening stem and the identity initialisation."""

import keras
import numpy as np
import pytest

from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.structure import hidden_kernels
from hvdtrain.models.whitening import whitening_kernel
from tests.engine.test_step import replica_for
from tests.jobs import small_table


def fastnet(classes=2, **options):
    return build_model(ModelSpec("fastnet", tuple(map(str, range(classes))), options=options), seed=0)


def test_whitened_patches_are_uncorrelated_and_survive_the_relu():
    images = np.random.default_rng(0).normal(size=(200, 33, 33, 3)).cumsum(1).cumsum(2).cumsum(3).astype(np.float32)
    stem = fastnet().get_layer("stem_whitening")
    stem.set_weights([whitening_kernel(images, stem.kernel.shape)])
    positive, negative = np.split(np.maximum(stem(images), 0).reshape(-1, 24), 2, axis=1)
    outputs = positive - negative
    np.testing.assert_allclose(outputs.T @ outputs / len(outputs), np.eye(12), atol=0.1)


def test_blank_images_give_a_finite_stem():
    assert np.isfinite(whitening_kernel(np.zeros((2, 3, 3, 3)), (3, 3, 3, 24))).all()


def test_a_new_run_fits_the_stem_to_its_images_whatever_the_seed(tiny_data):
    tables = (small_table(model="fastnet", model_options={"widths": [8]}, seed=seed) for seed in (1, 2))
    first, second = (replica_for(table, tiny_data).learner.state.copy_to_host() for table in tables)
    kernel = first["model/stem_whitening/kernel"]
    np.testing.assert_array_equal(kernel[..., :12], -kernel[..., 12:])
    np.testing.assert_array_equal(kernel, second["model/stem_whitening/kernel"])


def test_each_convolution_starts_by_passing_its_input_on():
    conv = fastnet(widths=[32]).get_layer("stage1_block1_conv")
    inputs = np.random.default_rng(0).normal(size=(1, 5, 5, 24)).astype(np.float32)
    outputs = np.asarray(conv(inputs))
    np.testing.assert_allclose(outputs[..., :24], inputs, atol=1e-6)
    assert outputs[..., 24:].std() > 0.1


@pytest.mark.parametrize("size", [(3, 3), (9, 50), (224, 224)])
def test_any_image_size_and_a_thousand_classes(size):
    assert fastnet(1000, widths=[4] * 5, depth=3)(np.zeros((1, *size, 3))).shape == (1, 1000)


def test_muon_takes_neither_the_stem_nor_the_head():
    assert hidden_kernels(fastnet(10, widths=[8])) == {"stage1_block1_conv/kernel", "stage1_block2_conv/kernel"}


@pytest.mark.parametrize(("name", "side"), [("resnet18", 2), ("resnet8", 16)])
def test_a_resnet_with_the_whitening_stem_keeps_its_stride(name, side):
    options = {"whitening": True, "zero_init_residual": False, "width": 4}
    model = build_model(ModelSpec(name, ("a", "b"), options=options))
    features = keras.Model(model.inputs[0], model.get_layer("pool").input)(np.zeros((1, 64, 64, 3)))
    assert features.shape[1:3] == (side, side)
    assert not model.get_layer("stem_whitening").trainable
    assert np.all(model.get_layer("stage1_block1_bn2").gamma.numpy() == 1)
