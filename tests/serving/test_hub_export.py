"""Exports for timm and transformers. The `long` tests load them in those libraries."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import hvdtrain
from hvdtrain.models.pretrained import Pretrained, load_pretrained
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import tensors_of
from hvdtrain.serving.hub_export import export_for
from hvdtrain.strategy.table import View
from tests.jobs import small_table

SCRIPT = Path(__file__).with_name("pytorch_client.py")
LIBRARIES = ["timm", "transformers"]
CLASSES = ("cat", "=dog", "é")
VIT = {"depth": 2, "width": 24, "heads": 2, "patch": 8, "grid": 3}
CONVNEXT = {"depths": [1, 1, 2, 1], "widths": [8, 16, 24, 32], "patch": 3}
SPECS = {
    "resnet": ModelSpec("resnet18", CLASSES, embedding=5),
    "bottleneck": ModelSpec("resnet50", ()),
    "vit": ModelSpec("vit_ti16", CLASSES, options=VIT, multi_label=True),
    "headless-vit": ModelSpec("vit_ti16", (), options=VIT | {"antialias": False, "mlp_ratio": 2.3}),
    "deit3": ModelSpec("vit_s14", CLASSES, options=VIT),
    "student": ModelSpec("vit_s14", (), options=VIT, projection=7),
    "convnext": ModelSpec("convnext_t", CLASSES, options=CONVNEXT),
    "unscaled-convnext": ModelSpec("convnext_s", (), options=CONVNEXT | {"layer_scale": None}),
    "mobilenet": ModelSpec("mobilenet_v2", CLASSES, options={"alpha": 0.35}),
    "googles-mobilenet": ModelSpec("mobilenet_v2", (), options={"alpha": 0.5, "tf_padding": True}, bn_epsilon=1e-3),
}


def stirred(spec, **view):
    """Returns a model whose tensors all differ. Its variances are small, so that batch norm's epsilon matters."""
    random = np.random.default_rng(0)
    tensors = {}
    for name, tensor in tensors_of(build_model(spec, seed=0)).items():
        noise = random.standard_normal(tensor.shape, np.float32)
        if name.endswith("variance"):
            tensors[name] = 1e-3 * (1 + np.abs(noise))
        elif "_bn" in name and name.endswith("gamma"):
            tensors[name] = 0.04 + 0.004 * noise
        else:
            tensors[name] = tensor + noise * (0.02 if tensor.ndim == 4 else 0.1)
    return Pretrained("the run", spec, tensors, View(**{"image_size": 32, "crop": "center"} | view))


@pytest.mark.parametrize(
    ("library", "name"),
    [
        pytest.param(library, name, marks=() if name == "vit" else pytest.mark.slow)
        for library in LIBRARIES
        for name in ("vit", "resnet", "convnext", "mobilenet", "student")
    ],
)
def test_an_export_reads_back_as_the_same_model(tmp_path, library, name):
    model = stirred(SPECS[name], interpolation="bicubic")
    copy = load_pretrained(str(export_for(library, model, tmp_path)))
    assert (copy.spec.class_names, copy.spec.multi_label) == (model.spec.class_names, model.spec.multi_label)
    assert (copy.view.image_size, copy.view.interpolation) == ((32, 32), "bicubic")
    assert copy.view.crop_fraction == pytest.approx(0.8)
    np.testing.assert_allclose(copy.spec.normalisation.mean, model.spec.normalisation.mean)
    if name == "resnet":
        variance = "stem_bn/moving_variance"
        np.testing.assert_allclose(copy.tensors[variance] + 1e-5, model.tensors[variance] + 1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("library", "spec", "view", "cause"),
    [
        ("timm", ModelSpec("fastnet", CLASSES), {}, "has no model like fastnet"),
        ("timm", ModelSpec("resnet8", CLASSES), {}, "only a plain resnet18"),
        ("timm", SPECS["vit"], {"flip_average": True}, "--no-flip_average"),
        ("timm", SPECS["vit"], {"crop": "rect"}, "--crop center"),
        ("timm", replace(SPECS["vit"], white=4095), {}, "more than 8 bits"),
        ("timm", replace(SPECS["vit"], options=VIT | {"epsilon": 0.1}), {}, "would give other results"),
        ("timm", replace(SPECS["vit"], options=VIT | {"pool": "token_and_mean"}), {}, "Export for transformers"),
        ("timm", replace(SPECS["convnext"], options=CONVNEXT | {"patch": 2}), {}, "after patches of 2"),
        ("transformers", SPECS["convnext"], {"image_size": (32, 48)}, "not square"),
    ],
)
def test_what_the_library_cannot_express_is_refused(tmp_path, library, spec, view, cause):
    with pytest.raises(hvdtrain.InputError, match=cause):
        export_for(library, stirred(spec, **view), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_export_replaces_an_earlier_one_and_nothing_else(cli, tmp_path):
    export_for("transformers", stirred(SPECS["vit"]), tmp_path / "a")
    cli("export", "--pretrained", tmp_path / "a", tmp_path / "a", "--format", "timm", "--crop", "squash")
    assert sorted(it.name for it in (tmp_path / "a").iterdir()) == ["config.json", "model.safetensors"]
    assert load_pretrained(str(tmp_path / "a")).view.crop == "squash"
    safetensors.numpy.save_file({"theirs": np.zeros(1)}, tmp_path / "model.safetensors")
    assert "did not write" in cli("export", "--pretrained", tmp_path / "a", tmp_path, "--format", "timm", expect=2)
    assert list(safetensors.numpy.load_file(tmp_path / "model.safetensors")) == ["theirs"]


@pytest.mark.long
def test_the_libraries_compute_the_same_from_random_weights(torch_python, tmp_path):
    images = np.random.default_rng(0).standard_normal((3, 32, 32, 3), np.float32)
    np.save(tmp_path / "images.npy", images)
    expected = {}
    for name, spec in SPECS.items():
        model = stirred(spec)
        headless = replace(spec, projection=None)
        tensors = {key: it for key, it in model.tensors.items() if spec.classes or not key.startswith("head/")}
        for library in LIBRARIES:
            folder = export_for(library, model, tmp_path / f"{library}-{name}")
            expected[folder] = np.asarray(replace(model, spec=headless, tensors=tensors).model()(images))
    subprocess.run([torch_python, SCRIPT, tmp_path / "images.npy", *expected], check=True, timeout=1800)
    for folder, ours in expected.items():
        assert np.ptp(ours, axis=0).max() > 1e-3 * np.ptp(ours), folder.name  # or the images would not matter
        np.testing.assert_allclose(np.load(folder / "outputs.npy"), ours, atol=5e-5 * np.ptp(ours), err_msg=folder.name)


@pytest.mark.long
@pytest.mark.parametrize(
    "source",
    [
        "timm/resnet18.a1_in1k",
        "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "timm/convnext_atto.d2_in1k",
        "timm/mobilenetv2_100.ra_in1k",
        "from scratch",
    ],
)
def test_the_libraries_pick_predicts_class(cli, torch_python, photos, tmp_path, source):
    model = ["--pretrained", source]
    if source == "from scratch":
        hvdtrain.prepare(train=photos / "val", dest=tmp_path / "data", sizes=[160])
        phase = {"epoch": [0, 20], "lr": [1e-3, 0], "batch_size": 50, "image_size": 64, "crop_area": 1}
        table = small_table(ranks=1, model="resnet18", optimizer="adamw", every_phase={}, phases=[phase], eval="off")
        hvdtrain.train(table, data_dir=tmp_path / "data", log_dir=tmp_path / "run", verbosity=0)
        model = [tmp_path / "run"]
    files = sorted(photos.glob("val/*/*"))
    ours = [it["predictions"][0]["name"] for it in json.loads(cli("predict", *model, *files, "--json"))]
    for library in LIBRARIES:
        cli("export", *model, tmp_path / library, "--format", library)
    subprocess.run([torch_python, SCRIPT, photos, *(tmp_path / it for it in LIBRARIES)], check=True, timeout=1800)
    agreed = [np.sum(np.load(tmp_path / it / "outputs.npy") == ours) for it in LIBRARIES]
    print(f"{source}: {agreed} of {len(ours)}, in {len(set(ours))} classes")
    assert len(ours) == 250 and min(agreed) >= 247
