"""Under every crop, `predict` and the exports give a picture the answer that evaluation gives it."""

import json
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.input.evaluation_batches import EvaluationSet
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec, Normalisation
from hvdtrain.models.tensors import tensors_of
from hvdtrain.serving.export import export
from hvdtrain.serving.onnx_export import export_onnx
from hvdtrain.serving.prediction import predict
from hvdtrain.serving.preprocessing import shown_shape
from hvdtrain.serving.staging import staging_folder
from hvdtrain.strategy.table import View
from tests.jobs import ROOT, jpeg_of

CROPS = View.model_json_schema()["properties"]["crop"]["enum"]
SIDE = 24


def sensitive(classes):
    """Its answers move by about 0.02 with another crop, and by 0.0001 where a pixel is rounded the other way."""
    body = [keras.layers.Conv2D(16, 4, 4, activation="tanh"), keras.layers.GlobalAveragePooling2D()]
    return keras.Sequential([keras.Input((None, None, 3)), *body, keras.layers.Dense(classes)])


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """The split, and its records as files: blocks of colour, from very tall to very wide."""
    root = tmp_path_factory.mktemp("crops")
    random = np.random.default_rng(0)
    for number, (height, width) in enumerate([(20, 8), (11, 8), (9, 8), (8, 8), (8, 10), (8, 12), (8, 25)]):
        (file := root / f"source/train/{number % 2}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(jpeg_of(random.integers(0, 256, (height, width, 3), np.uint8).repeat(3, 0).repeat(3, 1)))
    prepare(root / "source", root / "data", [SIDE])
    split = open_split(root / "data", str(SIDE), "train")
    files = [root / f"{index}.jpg" for index in range(split.count)]
    for file, jpeg in zip(files, split.read(np.arange(split.count)), strict=True):
        file.write_bytes(jpeg)
    return split, files


@pytest.mark.parametrize("crop", CROPS)
def test_what_is_scored_is_what_is_served(pictures, tmp_path, crop):
    (split, files) = pictures
    view = View(image_size=20, crop=crop, crop_fraction=0.9, flip_average=crop in ("squash", "rect"))
    unit = Normalisation((128,) * 3, (16,) * 3)
    spec = ModelSpec(f"{__name__}:sensitive", ("a", "b", "c"), shown_shape(view), unit)
    model = build_model(spec, seed=0)
    scored = np.zeros((split.count, 3))
    data = EvaluationSet(split, view, 4)
    for batch in data.read(data.batches, 1, "/CPU:0"):
        inputs = (np.float32(batch.inputs) - 128) / 16
        other_side = inputs[:, :, ::-1] if view.flip_average else inputs
        scored[batch.indices] = tf.nn.softmax((model(inputs) + model(other_side)) / 2)
    trained = Pretrained("toy", spec, tensors_of(model), view)

    guesses = [sorted(it["predictions"], key=lambda it: it["label"]) for it in predict(trained, files, 3, 5)]
    np.testing.assert_allclose([[it["probability"] for it in row] for row in guesses], scored, atol=1e-3)

    served = tf.saved_model.load(folder := export(trained, tmp_path))
    found = served.signatures["serving_default"](image_bytes=tf.constant([file.read_bytes() for file in files]))
    np.testing.assert_allclose(found["probabilities"], scored, atol=1e-3)
    assert json.loads((folder / "preprocessing.json").read_text())["crop"] == crop

    export_onnx(trained, tmp_path)
    client = runpy.run_path(str(ROOT / "docs/examples/classify_onnx.py"))["probabilities"]
    np.testing.assert_allclose(list(client(tmp_path, files)), scored, atol=1e-3)


def test_an_export_removes_what_a_killed_one_left_but_not_what_a_running_one_holds(tmp_path):
    code = "import os, pathlib, sys; from hvdtrain.serving.staging import staging_folder\n"
    code += "with staging_folder(pathlib.Path(sys.argv[1])) as it: (it / 'half').touch(); os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, timeout=120)
    assert list(tmp_path.rglob("half"))
    with staging_folder(tmp_path) as running, staging_folder(tmp_path):
        assert running.exists() and not list(tmp_path.rglob("half"))
    assert not list(tmp_path.iterdir())
