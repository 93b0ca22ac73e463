import gc
import json
import runpy
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import hvdtrain
from hvdtrain.input.views import crop_and_resize
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import tensors_of
from hvdtrain.serving import onnx_export
from hvdtrain.strategy.model_names import APPLICATIONS, OWN_MODELS
from hvdtrain.strategy.table import View
from tests.jobs import ROOT

EXAMPLE = ROOT / "docs/examples/classify_onnx.py"
CLIENT = """
import json, runpy, sys
sys.modules["hvdtrain"] = sys.modules["tensorflow"] = sys.modules["keras"] = None  # importing any now fails
example, folder, *files = sys.argv[1:]
print(json.dumps([row.tolist() for row in runpy.run_path(example)["probabilities"](folder, files)]))
"""


def served(folder, files):
    result = subprocess.run([sys.executable, "-c", CLIENT, EXAMPLE, folder, *files], capture_output=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return np.array(json.loads(result.stdout))


def predicted(cli, *words):
    rows = json.loads(cli("predict", *words, "--top_k", 1000, "--json"))
    by_label = [sorted(row["predictions"], key=lambda it: it["label"]) for row in rows]
    return np.array([[it["probability"] for it in row] for row in by_label])


def untrained(name, shape=(16, 16, 3), **more):
    spec = ModelSpec(name, ("a", "b"), shape, **more)
    view = View(image_size=shape[:2] if spec.takes_images else 1)
    return Pretrained(name, spec, tensors_of(build_model(spec, seed=0)), view)


def test_onnx_runtime_alone_agrees_with_predict(cli, trained, tiny_data, tmp_path):
    files = sorted(tiny_data.parent.glob("source/val/*/?.png"))
    assert cli("export", trained, tmp_path, "--format", "onnx").strip() == str(tmp_path / "model.onnx")
    np.testing.assert_allclose(served(tmp_path, files), predicted(cli, trained, *files), atol=5e-3)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [(it.name, it.type, it.shape) for it in (*session.get_inputs(), *session.get_outputs())] == [
        ("images", "tensor(uint8)", ["batch", 16, 16, 3]),
        ("probabilities", "tensor(float)", ["batch", 4]),
        ("logits", "tensor(float)", ["batch", 4]),
        ("embedding", "tensor(float)", ["batch", 3]),
    ]
    convolutions = [node for node in onnx.load(tmp_path / "model.onnx").graph.node if node.op_type == "Conv"]
    assert len(convolutions) == 13  # the outputs share one backbone
    assert json.loads((tmp_path / "preprocessing.json").read_text())["class_names"] == [f"class{n}" for n in range(4)]


@pytest.mark.parametrize("crop", ["squash", "center", "snapped"])
@pytest.mark.parametrize(("interpolation", "fraction"), [("bilinear", 1), ("bicubic", 0.875)])
def test_the_example_crops_as_predict_does(tmp_path, crop, interpolation, fraction):
    cropped = runpy.run_path(str(EXAMPLE))["cropped"]
    random = np.random.default_rng(0)
    for _ in range(8):
        view = View(
            image_size=random.integers(8, 40, 2).tolist(),
            crop=crop,
            interpolation=interpolation,
            crop_fraction=fraction,
        )
        pixels = random.integers(60, 200, (*random.integers(10, 90, 2), 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "a.png")
        ours = crop_and_resize(view, pixels, view.image_size).numpy().astype(int)
        assert np.abs(cropped(tmp_path / "a.png", view.model_dump()) - ours).max() <= 1


def test_a_model_of_vectors_has_no_crop(tmp_path):
    onnx_export.export_onnx(untrained("mlp", (7,)), tmp_path)
    settings = json.loads((tmp_path / "preprocessing.json").read_text())
    assert settings["input"] == {"name": "vectors", "dtype": "float32", "shape": [None, 7]} and "crop" not in settings


def test_an_operation_that_onnx_lacks_is_named_and_nothing_is_written(tmp_path):
    with pytest.raises(hvdtrain.InputError, match="uses PyFunc, which ONNX lacks"):
        onnx_export.export_onnx(untrained("tests.user_models:with_hook"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_weights_outlive_a_garbage_collection(tmp_path, monkeypatch):
    convert = onnx_export._converted
    monkeypatch.setattr(onnx_export, "_converted", lambda *given: (gc.collect(), convert(*given))[1])
    assert onnx_export.export_onnx(untrained("tests.user_models:small"), tmp_path).exists()


def test_a_conversion_that_changes_the_results_is_refused(tmp_path, monkeypatch):
    convert = onnx_export._converted
    monkeypatch.setattr(onnx_export, "_converted", lambda *given: convert(*given).replace(b"Tanh", b"Relu"))
    with pytest.raises(hvdtrain.HvdtrainError, match="different results"):
        onnx_export.export_onnx(untrained("tests.user_models:small"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in (*OWN_MODELS, *APPLICATIONS) if name != "mlp"])
def test_every_built_in_model_converts(name, tmp_path):
    """The export itself compares ONNX Runtime's results with TensorFlow's."""
    file = onnx_export.export_onnx(untrained(name, (112, 112, 3)), tmp_path)
    assert onnxruntime.InferenceSession(file).get_outputs()[0].shape == ["batch", 2]
    file.unlink()


@pytest.mark.long
@pytest.mark.parametrize("weights", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_onnx_runtime_agrees_with_predict_on_real_photos(cli, photos, tmp_path, weights):
    files = sorted(file for file in photos.glob("val/*/*") if file.is_file())
    cli("export", "--pretrained", weights, tmp_path, "--format", "onnx")
    theirs = served(tmp_path, files)
    ours = predicted(cli, "--pretrained", weights, *files)
    print(f"the probabilities differ by {np.abs(theirs - ours).max():.4f} at most")
    assert len(files) == 250 and (theirs.argmax(1) == ours.argmax(1)).all()
    assert np.abs(theirs - ours).max() < 0.02
