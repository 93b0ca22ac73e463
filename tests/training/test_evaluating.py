"""The keys under `eval`: plateaus, no evaluation, raw weights and named sets."""

import json

import pytest

import hvdtrain
from hvdtrain import InputError
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.runs.details import read_details
from hvdtrain.strategy.loading import load_table, stored_table
from hvdtrain.strategy.table import Plateau
from hvdtrain.training.evaluating import follow_plateau
from tests import jobs

PHASE = {"epoch": [0, 8], "lr": 0.1, "batch_size": 30, "image_size": 8}


def train(folder, data, evaluation, table=None, **flags):
    file = jobs.write_table(folder.parent, jobs.small_table(ranks=1, phases=[PHASE], eval=evaluation, **table or {}))
    return hvdtrain.train(file, data_dir=data, log_dir=folder, verbosity=0, **flags)


@pytest.mark.parametrize(
    ("metric", "keys", "scores", "waited"),
    [
        ("top1", {}, [0.5, 0.5, 0.4, 0.6, 0.6], [0, 1, 2, 0, 1]),
        ("loss", {}, [2, 1, 1.5, 1, 0.9], [0, 0, 1, 2, 0]),
        ("top1", {"min_delta": 0.1}, [0.7, 0.76, 0.8, 0.82], [0, 1, 2, 0]),
        ("top1", {"after_epoch": 3}, [0.5, 0.4, 0.4, 0.4, 0.4], [0, 0, 0, 1, 2]),
    ],
)
def test_what_counts_towards_a_plateau(metric, keys, scores, waited):
    states = [None]
    for epoch, score in enumerate(scores, 1):
        states.append(follow_plateau(Plateau(**keys), states[-1], metric, score, epoch))
    assert [state["waited"] for state in states[1:]] == waited


def test_a_plateau_ends_a_run_at_the_same_step_straight_or_resumed(tiny_data, tmp_path):
    keys = {"plateau": {"patience": 2, "min_delta": 1}}  # no gain can be that large
    straight = train(tmp_path / "straight", tiny_data, keys)
    assert (straight["status"], straight["reason"], straight["step"]) == ("done", "a plateau", 15)
    assert read_details(tmp_path / "straight/details").step == straight["best"]["step"] < 15
    train(tmp_path / "resumed", tiny_data, keys, max_steps=12)
    for _ in range(2):  # the second finds nothing to do
        resumed = train(tmp_path / "resumed", tiny_data, keys)
        assert (resumed["step"], resumed["weights_sha256"]) == (15, straight["weights_sha256"])
    assert train(tmp_path / "resumed", tiny_data, {"plateau": {"patience": 3, "min_delta": 1}})["step"] == 20


def test_with_evaluation_off_a_run_needs_no_validation_split(tmp_path):
    prepare(jobs.write_pictures(tmp_path / "source", {"train": 30}), tmp_path / "data", [24])
    with pytest.raises(InputError, match="--target_top1 needs evaluations"):
        train(tmp_path / "run", tmp_path / "data", "off", target_top1=0.5)
    summary = train(tmp_path / "run", tmp_path / "data", "off")
    assert (summary["status"], summary["step"], summary["eval"]) == ("done", 8, None)
    assert not jobs.records(tmp_path / "run", "eval")


def test_raw_weights_and_named_sets_score_as_eval_does(cli, tiny_data, tmp_path):
    source = jobs.write_pictures(tmp_path / "source", {"val": 20}, seed=2)
    (source / "val/class0").rename(tmp_path / "unused")  # so its labels differ from the model's
    prepare(source, tmp_path / "other", [24])
    sets = {"Other-Camera": {"data_dir": str(tmp_path / "other/24")}, "large": {"image_size": 16, "prefix": "train"}}
    run = tmp_path / "run"
    flags = {"table": {"ema": 0.99}, "stage_dir": tmp_path / "stage"}
    train(run, tiny_data, {"sets": sets}, max_steps=5, **flags)
    summary = train(run, tiny_data, {"sets": sets}, max_steps=10, **flags)

    def scored(*words):
        return pytest.approx(json.loads(cli("eval", run, "--json", *words)), abs=1e-5)

    assert summary["eval"] != summary["eval_raw"] == scored("--raw_weights")
    assert summary["eval_sets"]["Other-Camera"] == scored("--data_dir", tmp_path / "other")
    assert summary["eval_sets"]["large"] == scored("--image_size", 16, "--prefix", "train")
    assert (run / "hvd_train.txt").read_text().count("also scored, Other-Camera: top-1") == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{enabled: false, plateau: 3}", "only in evaluations during the run"),
        ("{every_epochs: 0, plateau: 3}", "only in evaluations during the run"),
        ("{plateau: {patiense: 3}}", "Did you mean .*patience"),
        ("{plateau: 0}", "patience is 0"),
        ("{sets: {a/b: {}}}", "the name 'a/b'"),
        ("{sets: {v2: {data_dri: x}}}", "Did you mean .*data_dir"),
    ],
)
def test_a_fault_under_eval_is_named_with_its_line(tmp_path, text, cause):
    (file := tmp_path / "t.yaml").write_text(f"phases: [{json.dumps(PHASE)}]\neval: {text}\n")
    with pytest.raises(InputError, match=rf"t\.yaml:2: .*{cause}"):
        load_table(file)


@pytest.mark.parametrize(("text", "enabled"), [("off", False), ("false", False), ("none", False), ("", True)])
def test_spellings_of_no_evaluation_survive_storing(tmp_path, text, enabled):
    (file := tmp_path / "t.yaml").write_text(f"phases: [{json.dumps(PHASE)}]\neval: {text}\n")
    assert stored_table(load_table(file).to_json()).eval.enabled == enabled


@pytest.mark.parametrize("metric", ["top1", "loss"])
def test_after_a_plateau_the_runs_model_is_its_best(tmp_path, capsys, metric):
    phases = [{"epoch": [0, 1], "lr": 0.02}, {"epoch": [1, 9], "lr": 300}]
    table = {"model": "mlp", "optimizer": "adam", "every_phase": {"batch_size": 20}, "phases": phases}
    table |= {"synthetic": {"features": 4, "train": 400, "validation": 200}, "eval": {"plateau": 1, "metric": metric}}
    summary = hvdtrain.train(table, log_dir=tmp_path, keep_checkpoints=1, tensorboard=False)
    assert (summary["reason"], summary["default_checkpoint"]) == ("a plateau", "best")
    assert f"The run's model is the best one, of step {summary['best']['step']}" in capsys.readouterr().out
    assert hvdtrain.evaluate(tmp_path)["loss"] == pytest.approx(summary["best"]["loss"])
    assert hvdtrain.evaluate(tmp_path, checkpoint="latest")["loss"] == pytest.approx(summary["eval"]["loss"])
    assert summary["eval"]["loss"] != pytest.approx(summary["best"]["loss"], rel=0.1)
