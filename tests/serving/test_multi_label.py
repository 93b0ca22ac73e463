"""From a list of several labels an image to a trained, scored and exported model."""

import json

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from PIL import Image

import hvdtrain
from hvdtrain.runs.details import read_details
from tests import jobs
from tests.metrics.test_multi_label import average_precision
from tests.metrics.test_single_label import rows_of

COLOURS = ("red", "green", "blue")
PHASE = {"epoch": [0, 4], "lr": 0.1, "batch_size": 8, "image_size": 8, "mixup": 0.1}
VIEW = {"batch_size": 16, "crop_fraction": 1}
TABLE = jobs.small_table(ranks=2, phases=[PHASE], eval=VIEW, every_phase={"data_dir": "8"})


def channels_of(number):
    return np.array([number >> bit & 1 for bit in range(3)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A picture is labelled with its bright channels, and 96.jpg, which has none, wrongly."""
    folder = tmp_path_factory.mktemp("colours")
    random = np.random.default_rng(0)
    lines = ["file,labels,split"]
    (folder / "source").mkdir()
    for number in range(128):
        pixels = 50 + 150 * channels_of(number) + random.normal(0, 15, (8, 8, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"source/{number}.jpg", quality=95)
        labels = "red" if number == 96 else "|".join(np.compress(channels_of(number), COLOURS))
        lines.append(f"{number}.jpg,{labels},{'train' if number < 96 else 'val'}")
    (folder / "source/labels.csv").write_text("\n".join(lines))
    hvdtrain.prepare(folder / "source", folder / "data", sizes=[8], layout="multi-label")
    hvdtrain.train(TABLE, data_dir=folder / "data", log_dir=folder / "run", verbosity=0)
    return folder


def test_the_runs_map_is_that_of_predicts_probabilities(cli, folder):
    numbers = range(96, 128)
    summary = jobs.summary(folder / "run")
    results = json.loads(cli("predict", folder / "run", *(folder / f"source/{it}.jpg" for it in numbers), "--json"))
    found = np.array(
        [[{it["name"]: it["probability"] for it in r["predictions"]}[c] for c in COLOURS] for r in results]
    )
    truth = np.array([channels_of(number) for number in numbers])
    assert np.array_equal(found > 0.5, truth)
    truth[0, 0] = 1
    expected = np.mean([average_precision(*column) for column in zip(truth.T, found.T, strict=True)])
    assert 0.9 < summary["eval"]["map"] == pytest.approx(expected, abs=0.005)
    assert json.loads(cli("eval", folder / "run", "--json")) == pytest.approx(summary["eval"])
    assert summary["best"]["map"] == max(record["map"] for record in jobs.records(folder / "run", "eval"))
    mistakes = rows_of(folder / "run/details/mistakes.csv")
    assert [(it["source"], it["actual"], it["predicted"]) for it in mistakes] == [("96.jpg", "red", "")]
    assert read_details(folder / "run/details").classes[0].average_precision == 1


def test_both_exports_say_yes_to_several_classes(cli, folder, tmp_path):
    images = np.array(Image.open(folder / "source/99.jpg"))[None]
    cli("export", folder / "run", tmp_path / "saved")
    cli("export", folder / "run", tmp_path / "onnx", "--format", "onnx")
    served = tf.saved_model.load(tmp_path / "saved/1")
    found = served.signatures["images"](images=images)["probabilities"].numpy()
    assert (found > 0.5).tolist() == [[False, True, True]]  # blue, green, red
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    assert session.run(None, {"images": images})[0] == pytest.approx(found, abs=1e-4)


def test_a_single_label_model_is_not_scored_on_it(cli, folder, trained):
    assert "several labels" in cli("eval", trained, "--data_dir", folder / "data", "--folder", 8, expect=2)


@pytest.mark.ranks
@pytest.mark.slow
def test_three_ranks_of_which_one_has_no_batch_score_as_one(folder, tmp_path):
    job = jobs.Job(["eval", folder / "run", "--json", "--details", tmp_path], ranks=3).finish()
    three = read_details(tmp_path)
    one = read_details(folder / "run/details")
    assert three.scores == pytest.approx(one.scores, abs=1e-6), job.output
    assert (three.classes, three.confusions) == (one.classes, one.confusions)
    assert three.calibration_error == pytest.approx(one.calibration_error, abs=1e-6)
