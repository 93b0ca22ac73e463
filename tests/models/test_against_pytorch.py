"""Weights that timm and transformers saved compute here what they do there."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

from hvdtrain.datasets.images import decode_rgb
from hvdtrain.input.views import crop_and_resize
from hvdtrain.models.pretrained import load_pretrained, transplant
from hvdtrain.models.registry import build_model, features_of
from hvdtrain.models.tensors import assign

pytestmark = pytest.mark.long
SCRIPT = Path(__file__).with_name("pytorch_reference.py")
SHAPES = {"square": (112, 112), "wide": (224, 336)}  # multiples of both patch sizes


@pytest.fixture(scope="module")
def saved(torch_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    random = np.random.default_rng(0)
    images = {name: random.standard_normal((4, *sides, 3), np.float32) for name, sides in SHAPES.items()}
    np.savez(folder / "images.npz", **images)
    subprocess.run([torch_python, SCRIPT, "random", folder], check=True, timeout=1800)
    return folder


@pytest.fixture(scope="module")
def files(photos):
    return sorted(photos.glob("val/*/*"))


@pytest.fixture(scope="module")
def real(torch_python, files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    subprocess.run([torch_python, SCRIPT, "real", folder, *files], check=True, timeout=3600)
    return np.load(folder / "real.npz")


@pytest.mark.parametrize(
    "name",
    [
        "timm-vit_tiny_patch16_224",
        "timm-deit3_small_patch16_224",
        "timm-vit_small_patch14_dinov2",
        "timm-convnext_tiny",
        "timm-convnext_atto",
        "timm-mobilenetv2_100",
        "timm-mobilenetv2_050",
        "transformers-vit",
        "transformers-dinov2",
        "transformers-convnext",
        "transformers-mobilenet_v2",
    ],
)
def test_random_weights_give_the_same_logits_at_two_sizes(saved, name):
    pretrained = load_pretrained(str(saved / name))
    model = build_model(pretrained.spec)
    assign(model, pretrained.tensors, name)
    for shape, theirs in np.load(saved / name / "logits.npz").items():
        assert np.ptp(theirs, axis=0).max() > 1e-3  # or the images would not matter
        ours = model(np.load(saved / "images.npz")[shape])
        print(f"{name}, {shape}: off by {np.abs(ours - theirs).max():.1e} in logits up to {np.abs(theirs).max():.0f}")
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-4, err_msg=shape)


def test_googles_vit_picks_pytorchs_class(cli, real, files):
    results = json.loads(cli("predict", "--pretrained", "google/vit-base-patch16-224", *files, "--json"))
    agreed = np.equal([result["predictions"][0]["label"] for result in results], real["vit"].argmax(axis=1))
    print(f"{agreed.sum()} of {len(agreed)}")
    assert len(agreed) == 250 and agreed.sum() >= 247


def test_dinov2_gives_transformers_features(real, files):
    pretrained = load_pretrained("facebook/dinov2-small")
    spec = replace(pretrained.spec, class_names=("a", "b"))
    view = pretrained.view
    model = build_model(spec)
    assign(model, transplant(pretrained, model, spec), "dinov2")
    pixels = np.stack([crop_and_resize(view, decode_rgb(file.read_bytes()), view.image_size) for file in files])
    inputs = (pixels - spec.normalisation.mean) / spec.normalisation.std
    ours = keras.Model(model.inputs[0], features_of(model)).predict(inputs, 10, verbose=0)
    theirs = real["dinov2"]
    cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    print(f"mean {cosines.mean():.6f}, least {cosines.min():.6f}")
    assert cosines.min() >= 0.999
