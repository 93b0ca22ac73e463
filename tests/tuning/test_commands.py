"""`tune` and `finetune` on real ranks. No test depends on how fast they are."""

import json
import signal

import pytest

import hvdtrain
from hvdtrain.strategy.loading import load_table
from hvdtrain.tuning.measurements import log_beside, read_log
from tests import jobs, user_models

MODEL = "tests.user_models:small"


@pytest.fixture(scope="module")
def weights(tiny_data, tmp_path_factory):
    """A run to start from, which knows four of the colours."""
    run = tmp_path_factory.mktemp("weights") / "run"
    phase = {"epoch": [0, 4], "lr": [0.1, 0.01], "batch_size": 16, "image_size": 16, "data_dir": "24"}
    hvdtrain.train({"model": MODEL, "phases": [phase], "eval": {"enabled": False}}, data_dir=tiny_data, log_dir=run)
    return run


@pytest.mark.slow
@pytest.mark.ranks
def test_a_stopped_tune_continues_on_two_ranks_and_its_table_trains(tiny_data, tmp_path):
    table = tmp_path / "tables" / "a b.yaml"
    words = ["tune", "--data_dir", tiny_data, "--budget", "4m", "--out", table, "--model", MODEL, "--json"]
    stopped = jobs.Job(words, ranks=2)
    stopped.wait_for("images/s")
    stopped.kill()
    before = read_log(log_beside(table)).measurements
    assert len(before) >= 2
    assert not table.exists()

    assert f"continuing after {len(before)} measurements" in jobs.Job(words, ranks=2).finish().output
    log = read_log(log_beside(table))
    assert {key: log.measurements[key] for key in before} == before
    assert hvdtrain.plan(table, data_dir=tiny_data)["total_steps"] == log.result["steps"]
    assert load_table(table).ranks == 2
    assert hvdtrain.train(table, data_dir=tiny_data, log_dir=tmp_path / "run", num_epochs=20)["eval"]["top1"] > 0.9


@pytest.mark.slow
def test_finetune_goes_from_unbalanced_folders_to_a_report_and_resumes(weights, tmp_path, cli):
    photos = jobs.write_pictures(tmp_path / "photos", {".": 180}, classes=3, seed=1)
    run = tmp_path / "run"
    for file in sorted((photos / "class2").iterdir())[10:]:
        file.unlink()
    asked = {"pretrained": weights, "budget": "20m", "sizes": [16]}

    stopped = hvdtrain.finetune(photos, run, callback=lambda record: record["kind"] == "train", **asked)
    assert (stopped["status"], stopped["report"]) == ("stopped", None)
    chosen = (run / "table.yaml").read_text()

    words = ["finetune", photos, "--log_dir", run, "--pretrained", weights, "--sizes", 16]
    done = json.loads(cli(*words, "--budget", "20m", "--json"))
    assert (done["status"], done["report"]) == ("done", str(run / "report.html"))
    assert "class2" in (run / "report.html").read_text()
    assert (run / "table.yaml").read_text() == chosen
    assert [record["step"] for record in jobs.records(run, "train")].count(0) == 1
    assert done["eval"]["count"] == pytest.approx(130 / 5, abs=5)  # each picture's content decides its split
    assert done["eval"]["balanced_top1"] > 0.9

    assert "was tuned with budget 1200" in cli(*words, "--budget", "10m", expect=2)
    assert cli(*words, "--budget", "20m").endswith(f"Report: {run / 'report.html'}\n")
    assert len(jobs.records(run, "train")) >= 40
    assert not any(phase.flip or phase.crop_area[0] < 1 for phase in load_table(run / "table.yaml").phases)

    log_beside(run / "table.yaml").write_text("{")
    assert json.loads(cli(*words, "--json"))["weights_sha256"] == done["weights_sha256"]
    next((photos / "class0").iterdir()).unlink()
    assert cli(*words, expect=2).endswith("Choose another --log_dir, or start again with --clear_log.\n")


@pytest.mark.long
def test_python_tunes_a_function_and_keeps_a_table_that_exists(tiny_data, tmp_path):
    table = tmp_path / "table.yaml"
    asked = {"model": user_models.small, "sizes": [16], "lr": 0.05}
    result = hvdtrain.tune(tiny_data, "2m", table, **asked)
    assert (result["sizes"], result["lr"], result["trials"]) == ([16], 0.05, [])
    table.write_text(edited := table.read_text() + "# mine\n")
    assert hvdtrain.tune(tiny_data, 120, table, **asked) == result
    with pytest.raises(hvdtrain.InputError, match=r"was tuned with lr 0\.05, and this command has 0\.1"):
        hvdtrain.tune(tiny_data, 120, table, **asked | {"lr": 0.1})
    assert table.read_text() == edited


@pytest.mark.long
@pytest.mark.ranks
def test_finetune_on_two_ranks_saves_on_a_signal_and_resumes(weights, tmp_path):
    photos = jobs.write_pictures(tmp_path / "photos", {".": 20}, classes=2)
    run = tmp_path / "run"
    words = ["finetune", photos, "--log_dir", run, "--pretrained", weights, "--budget", "20m"]
    stopped = jobs.Job(words)
    stopped.wait_for("Tuning ")
    stopped.process.send_signal(signal.SIGTERM)
    stopped.finish(75)
    assert "Only the head is trained" in jobs.Job(words, ranks=2).finish().output
    assert (jobs.summary(run)["world_size"], jobs.summary(run)["eval"]["top1"]) == (2, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give --budget"),
        (["--budget", "soon"], "--budget"),
        (["--budget", "1m", "--set", "every_phase.image_size=8"], "is chosen from the measurements"),
        (["--budget", "1m", "--set", "mixup=0.2"], "Write every_phase.mixup"),
        (["--budget", "1m", "--set", "seed=1", "--seed", 2], "both give seed"),
        (["--budget", "1m", "--sizes", "16,9000"], "sides from 1 to 8,192"),
        (["--budget", "1m"], "mine.yaml: exists"),
    ],
)
def test_tune_refuses_before_it_measures(tiny_data, tmp_path, cli, flags, message):
    (table := tmp_path / "mine.yaml").write_text("mine")
    assert message in cli("tune", "--data_dir", tiny_data, "--out", table, *flags, expect=2)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(table, "mine")]


def test_finetune_keeps_its_run_out_of_the_photos(tmp_path, cli):
    photos = jobs.write_pictures(tmp_path, {".": 8})
    assert "lies among the images" in cli("finetune", photos, "--log_dir", photos / "run", expect=2)
    assert not (photos / "run").exists()
