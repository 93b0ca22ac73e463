import json
import shutil
from pathlib import Path

import pytest

import hvdtrain
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import named_variables
from hvdtrain.runs import checkpoint, folder
from hvdtrain.strategy import loading
from tests import jobs

HERE = Path(__file__).parent
DATA = HERE.parent / "datasets/formats/prepared-v1"


@pytest.mark.parametrize("version", range(1, max(checkpoint.FORMAT_VERSION, folder.FORMAT_VERSION) + 1))
def test_a_released_run_opens_whole_and_resumes(cli, tmp_path, version):
    """The run was stopped at step 3 of 6. `finished.json` holds what its own release went on to compute."""
    run = shutil.copytree(HERE / f"run-v{version}", tmp_path / "run")
    stored = jobs.summary(run)
    expected = json.loads((run / "finished.json").read_text())
    assert jobs.checkpoint(run).weights_sha256() == stored["weights_sha256"]
    assert cli("status", run).startswith("stopped at step 3 of 6")
    scores = json.loads(cli("eval", run, "--data_dir", DATA, "--json"))
    assert {key: scores[key] for key in stored["eval"]} == pytest.approx(stored["eval"], abs=1e-4)

    result = hvdtrain.train(run / "strategy.json", data_dir=DATA, log_dir=run, display_every=1, log_samples=True)
    assert [record["indices"] for record in jobs.records(run, "samples")] == expected["samples"]
    assert {key: result["eval"][key] for key in expected["eval"]} == pytest.approx(expected["eval"], abs=1e-2)
    cli("report", run)


def test_our_resnets_keep_their_tensor_names():
    names = list(named_variables(build_model(ModelSpec("resnet8", ("a", "b"), blur_pool=True))))
    assert sorted(names) == (HERE / "resnet8-tensors.txt").read_text().split()


def ship(table, folder, monkeypatch):
    """Makes `table` the only shipped one, as a release would."""
    (folder / "shipped").mkdir(exist_ok=True)
    (folder / "shipped" / "ours.yaml").write_text(json.dumps(table))
    monkeypatch.setattr(loading, "pipelines_dir", lambda: folder / "shipped")


@pytest.mark.parametrize("is_released_format", [False, True])
def test_a_run_of_a_shipped_table_resumes_with_the_version_that_it_stored(
    tiny_data, tmp_path, monkeypatch, is_released_format
):
    def hash_after(run, steps, **flags):
        flags |= {"data_dir": tiny_data, "lr": 0.03, "verbosity": 0}
        return hvdtrain.train("ours", log_dir=tmp_path / run, max_steps=steps, **flags)["weights_sha256"]

    first = jobs.small_table(model="tests.user_models:without_dropout")
    ship(first, tmp_path, monkeypatch)
    straight = hash_after("straight", 3)
    with monkeypatch.context() as patch:
        if is_released_format:  # which does not name its shipped table
            patch.setattr("hvdtrain.training.startup.shipped_table_of", lambda table: None)
        hash_after("old", 1)
    ship(first | {"optimizer": "adamw", "phases": first["phases"][:1]}, tmp_path, monkeypatch)
    hash_after("old", 2)
    assert hash_after("old", 3) == straight != hash_after("new", 3)
    with pytest.raises(hvdtrain.InputError, match="seed"):
        hash_after("old", 4, seed=9)


def test_a_flag_that_is_left_out_on_resuming_a_shipped_table_is_refused(tiny_data, tmp_path, monkeypatch):
    ship(jobs.small_table(model="tests.user_models:without_dropout"), tmp_path, monkeypatch)
    flags = {"data_dir": tiny_data, "log_dir": tmp_path / "run", "verbosity": 0}
    hvdtrain.train("ours", seed=9, max_steps=1, **flags)
    with pytest.raises(hvdtrain.InputError, match="seed"):
        hvdtrain.train("ours", **flags)
