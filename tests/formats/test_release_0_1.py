"""What release 0.1 stored, under its default settings. `finished.json` holds what it went on to compute."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

import hvdtrain
from hvdtrain.runs.details import read_details
from hvdtrain.stores.lease import read_lease, seconds_left
from hvdtrain.tuning.measurements import read_log
from tests import jobs

STORED = Path(__file__).parent / "release-0.1"
FINISHED = json.loads((STORED / "finished.json").read_text())
MODEL = "tests.user_models:small"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def test_a_run_with_the_default_crop_scores_predicts_and_resumes_as_it_began(cli, stored):
    run = stored / "trained"
    data = stored / "finetuned/data"
    scores = json.loads(cli("eval", run, "--model", MODEL, "--data_dir", data, "--json"))
    assert scores["loss"] == pytest.approx(read_details(run / "details").scores["loss"], abs=1e-4)
    (answer,) = json.loads(cli("predict", run, stored / "photos/blue/0.jpg", "--model", MODEL, "--json"))
    assert [it["probability"] for it in answer["predictions"]] == pytest.approx(FINISHED["blue/0.jpg"], abs=1e-4)
    cli("report", run)

    result = hvdtrain.train(stored / "table.yaml", data_dir=data, log_dir=run)
    assert result["eval"]["loss"] == pytest.approx(FINISHED["trained"]["loss"], rel=0.01)


def test_a_stopped_finetune_resumes_with_the_same_command_on_the_same_cut(cli, stored):
    run = stored / "finetuned"
    before = (run / "table.yaml").read_text(), (run / "data/256/index.json").read_text()
    flags = ["--pretrained", "none", "--model", MODEL, "--sizes", 12, "--budget", "20m", "--lr", 0.05]
    cli("finetune", stored / "photos", "--log_dir", run, *flags, "--precision", "fp32")
    assert ((run / "table.yaml").read_text(), (run / "data/256/index.json").read_text()) == before
    assert jobs.summary(run)["eval"]["loss"] == pytest.approx(FINISHED["finetuned"]["loss"], rel=0.01)


def test_the_tuning_log_opens_whole():
    file = STORED / "finetuned/table.yaml.tuning.json"
    log = read_log(file)
    written = json.loads(file.read_text())
    assert (log.request, log.result) == (written["request"], written["result"])
    assert log.measurements.keys() == written["measurements"].keys()


def test_the_lease_is_honoured_for_its_term(monkeypatch):
    terms = read_lease(STORED)
    monkeypatch.setattr("time.time", lambda: terms["time"] + 10)
    assert seconds_left(terms) == pytest.approx(20)


def test_the_onnx_example_follows_the_stored_preprocessing():
    pytest.importorskip("onnx")
    probabilities = runpy.run_path(str(jobs.ROOT / "docs/examples/classify_onnx.py"))["probabilities"]
    (row,) = probabilities(STORED / "onnx", [STORED / "photos/blue/0.jpg"])
    assert row.tolist() == pytest.approx(FINISHED["blue/0.jpg"], abs=0.01)
