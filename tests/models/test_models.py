import subprocess
import sys

import keras
import numpy as np
import pytest
from scipy import ndimage

from hvdtrain import InputError
from hvdtrain.engine.buckets import cut_model
from hvdtrain.models.applications import application_names, application_normalisation
from hvdtrain.models.registry import MODELS, build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import named_variables, tensors_of
from hvdtrain.strategy.model_names import APPLICATIONS, OWN_MODELS, canonical_name

THOUSAND = tuple(map(str, range(1000)))
PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("resnet18", 11_689_512), ("resnet34", 21_797_672), ("resnet101", 44_549_160), ("resnet152", 60_192_808)],
)
def test_resnets_have_torchvisions_parameter_counts(name, parameters):
    model = build_model(ModelSpec(name, THOUSAND))
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == parameters


def test_names_and_values_do_not_depend_on_what_was_built_before():
    spec = ModelSpec("tests.user_models:small", ("a", "b"))
    first, second, other = (tensors_of(build_model(spec, seed=seed)) for seed in (1, 1, 2))
    assert list(first)[:2] == ["conv2d.0/kernel", "batchnormalization.0/gamma"]
    assert all(np.array_equal(first[name], second[name]) for name in first | second)
    assert not np.array_equal(first["dense.0/kernel"], other["dense.0/kernel"])


def test_blur_pool_is_a_binomial_filter_and_adds_nothing_to_train():
    plain, blurred = (build_model(ModelSpec("resnet8", ("a", "b"), blur_pool=blur)) for blur in (False, True))
    trained = [{name for name, it in named_variables(model).items() if it.trainable} for model in (plain, blurred)]
    assert trained[0] == trained[1]
    x = np.random.default_rng(0).normal(size=(1, 8, 8, 16)).astype(np.float32)
    pad, blur = (blurred.get_layer(f"stage2_block1_shortcut_blur{suffix}") for suffix in ("_pad", ""))
    expected = ndimage.convolve(x, np.outer([1, 2, 1], [1, 2, 1])[None, :, :, None] / 16, mode="constant")
    np.testing.assert_allclose(blur(pad(x)), expected[:, ::2, ::2], atol=1e-5)
    assert blurred(PIXELS[:, :21, :30]).shape == (2, 2)


@pytest.mark.parametrize("name", ["resnet8", "tests.user_models:without_dropout"])
def test_the_parts_of_a_cut_model_make_up_the_whole(name):
    model = build_model(ModelSpec(name, ("a", "b", "c")), seed=0)
    parts = cut_model(model, bucket_bytes=100)
    x = PIXELS
    for part in parts:
        x = part(x)
    assert len(parts) > 1
    assert sum(len(part.weights) for part in parts) == len(model.weights)
    np.testing.assert_allclose(x, model(PIXELS), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "family"), [("VGG16", "vgg16"), ("MobileNetV2", "mobilenet_v2"), ("DenseNet121", "densenet")]
)
def test_an_applications_normalisation_is_its_preprocess_input(name, family):
    found = application_normalisation(name)
    ours = ((PIXELS - found.mean) / found.std)[..., :: -1 if found.bgr else 1]
    np.testing.assert_allclose(ours, getattr(keras.applications, family).preprocess_input(PIXELS.copy()), atol=1e-3)


def test_the_list_of_names_is_what_can_be_built():
    assert (sorted(OWN_MODELS), sorted(APPLICATIONS)) == (sorted(MODELS), sorted(application_names()))


def test_an_unknown_name_is_refused_without_tensorflow():
    code = "import sys; sys.modules['tensorflow'] = sys.modules['keras'] = None\n"
    code += "from hvdtrain.strategy.model_names import canonical_name; canonical_name('resnet5')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert b"InputError: unknown model 'resnet5'. Did you mean resnet50?" in done.stderr


def test_model_names():
    meant = {"resnet50": "resnet50", "ResNet50": "ResNet50", "ResNet-18": "resnet18", "ViT-S/16": "vit_s16"}
    meant |= {"mobilenet_v2": "mobilenet_v2", "mobilenetv2": "MobileNetV2", "convnext_tiny": "convnext_t"}
    meant |= {"ConvNeXtTiny": "ConvNeXtTiny", "convnext_large": "ConvNeXtLarge", "vit_base_patch16_224": "vit_b16"}
    assert {name: canonical_name(name) for name in meant} == meant


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("VGG16", {}, "takes one fixed image size, and the table has several"),
        ("NASNetMobile", {}, "takes one fixed image size, and the table has several"),
        ("tests.user_models:fixed_size", {}, r"fixed input shape \(12, 12, 3\), and the table has several"),
        ("tests.user_models:fixed_size", {"input_shape": (12, 12, 3), "options": {"activation": "softmax"}}, "logits"),
        ("tests.user_models:small", {"options": {"depth": 3}}, "unexpected keyword argument 'depth'"),
        ("tests.user_models:absent", {}, "has no attribute 'absent'"),
        ("MobileNetV2", {"blur_pool": True}, "blur_pool applies to hvdtrain's own ResNets"),
    ],
)
def test_models_that_cannot_work_are_refused(name, changes, message):
    with pytest.raises(InputError, match=message):
        build_model(ModelSpec(name, ("a", "b", "c"), **changes))
