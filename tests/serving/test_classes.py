"""A class is the same class in `eval`, `predict` and the export, however it is named."""

import csv
import io
import json
import resource

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain import InputError
from hvdtrain.datasets.imagenet import imagenet_subsets, imagenet_synsets
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import tensors_of
from hvdtrain.serving.export import export
from hvdtrain.serving.sources import ModelSource
from hvdtrain.strategy.table import View
from tests.datasets.writers import picture, write_files

SYNSETS = imagenet_synsets()
ODD_NAMES = ("two\nlines", "carriage\rreturn", "n01440764")


def constant(classes):
    head = keras.layers.Dense(classes, kernel_initializer="zeros", name="head")
    return keras.Sequential([keras.Input((None, None, 3)), keras.layers.GlobalMaxPooling2D(), head])


def model_that_ranks(favourites, names=SYNSETS):
    spec = ModelSpec("tests.serving.test_classes:constant", names)
    tensors = tensors_of(build_model(spec))
    tensors["head/bias"][favourites] = np.arange(len(favourites), 0, -1)
    return Pretrained("toy", spec, tensors, View(image_size=(8, 8)))


@pytest.fixture
def use(monkeypatch):
    return lambda trained: monkeypatch.setattr(ModelSource, "load_each", lambda _: iter([(trained, None)]))


def prepared(root, folders):
    write_files(root / "source", {f"{folder}/{number}.jpg": picture(0) for number, folder in enumerate(folders)})
    prepare(root / "source", root / "data", [8])
    return root / "data"


def test_numbered_folders_are_imagenets_numbers_and_a_lone_split_is_advised(cli, use, tmp_path):
    data = prepared(tmp_path, [*range(1000), *[2] * 250])
    use(model_that_ranks([2]))
    words = ["eval", "--data_dir", data, "--batch_size", 625, "--json"]
    assert "only train. To score that, give --prefix train." in cli(*words, expect=2)
    scores = json.loads(cli(*words, "--prefix", "train"))
    assert scores["top1"] == 251 / 1250 and "subset" not in scores


@pytest.mark.parametrize(("subset", "favourite"), [("ImageNet-R", 1), ("ImageNet-A", 6)])
def test_only_a_subsets_own_classes_compete(cli, use, tmp_path, subset, favourite):
    data = prepared(tmp_path, [SYNSETS[number] for number in [*imagenet_subsets()[subset], *[favourite] * 50]])
    use(model_that_ranks([0, favourite]))  # neither has the tench
    words = ["eval", "--data_dir", data, "--prefix", "train", "--batch_size", 125]
    scores = json.loads(cli(*words, "--json"))
    assert (scores["top1"], scores["subset"]) == (51 / 250, subset)
    assert scores["loss"] == pytest.approx(np.log(np.e + 199) - 51 / 250, rel=1e-5)
    assert f"over the classes of {subset} only" in cli(*words)


def test_predictions_keep_their_name_and_gain_english(cli, use, tmp_path):
    (file := tmp_path / "a\rb.jpg").write_bytes(picture(0))
    use(model_that_ranks([2, 1, 0], ODD_NAMES))
    best = json.loads(cli("predict", "run", file, "--json"))[0]["predictions"][0]
    assert (best["label"], best["name"], best["display_name"]) == (2, "n01440764", "tench")
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", file, "--format", "csv"), newline="")))
    assert [(row["file"], row["name"]) for row in rows] == [(str(file), name) for name in reversed(ODD_NAMES)]
    lines = cli("predict", "run", file).splitlines()
    assert len(lines) == 4 and lines[1].endswith("tench")


def test_the_export_names_each_class_on_one_line_and_exactly_in_json(tmp_path):
    folder = export(model_that_ranks([2], ODD_NAMES), tmp_path)
    assert (folder / "class_names.txt").read_text().splitlines() == ["two lines", "carriage return", "n01440764"]
    classes = json.loads((folder / "classes.json").read_text())
    assert (tuple(it["name"] for it in classes), classes[2]["display_name"]) == (ODD_NAMES, "tench")
    served = tf.saved_model.load(folder)
    outputs = served.signatures["images"](images=tf.zeros((1, 8, 8, 3), tf.uint8))
    assert (outputs["top_names"][0, 0], outputs["top_display_names"][0, 0]) == (b"n01440764", b"tench")


def test_an_export_that_does_not_fit_on_the_disk_says_so_and_leaves_nothing(tmp_path):
    trained = model_that_ranks([0], ODD_NAMES)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(InputError, match=r"cannot be written: File too large\. Nothing was exported"):
            export(trained, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
