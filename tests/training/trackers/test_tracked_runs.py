"""Real training, killed and resumed, as the trackers see it."""

import os
import shutil

import pytest

from tests.jobs import records, small_table, start, summary, train
from tests.training.trackers.services import MlflowServer, offline_runs

pytestmark = pytest.mark.ranks
PATIENT = ("--tracker_timeout", 300, "--save_checkpoints_steps", 5)


def logged(log_dir, kind, field):
    return [(record["step"], record[field]) for record in records(log_dir, kind)]


def on_a_new_machine(log_dir):
    """Nothing but the checkpoints comes along."""
    moved = log_dir.with_name("elsewhere")
    shutil.copytree(log_dir / "checkpoints", moved / "checkpoints")
    return moved


@pytest.mark.long
def test_wandb_offline_has_one_run_across_a_failure_and_a_move(tiny_data, tmp_path):
    flags = ("--tracker", "wandb", *PATIENT)
    run = tmp_path / "run"
    train(small_table(), tiny_data, run, *flags, ranks=2, expect=1, faults=[{"do": "raise", "rank": 1, "step": 8}])
    (failed,) = offline_runs()
    assert failed["exit_code"] == 1 and "the planted fault" in failed["summary"]["result.error"]
    assert failed["rows"][-1]["step"] > summary(run)["checkpoint_step"]

    run = on_a_new_machine(run)
    train(small_table(), tiny_data, run, *flags)
    (whole,) = offline_runs()
    for kind, field in [("train", "loss"), ("eval", "top1")]:
        name = f"{kind}/{field}"
        assert [(row["step"], row[name]) for row in whole["rows"] if name in row] == logged(run, kind, field)
    assert (whole["id"], whole["config"]["phases.1.batch_size"], whole["exit_code"]) == (failed["id"], 3, 0)
    assert whole["summary"]["result.weights_sha256"] == summary(run)["weights_sha256"]


@pytest.fixture
def mlflow_server(tmp_path, monkeypatch):
    if not (program := os.environ.get("HVDTRAIN_TEST_MLFLOW")):
        pytest.skip("needs a server: set HVDTRAIN_TEST_MLFLOW to the `mlflow` program of a full installation")
    server = MlflowServer(program, tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.address)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.mark.long
def test_a_real_mlflow_server_has_one_run_across_a_kill_a_move_and_outages(mlflow_server, tiny_data, tmp_path):
    server = mlflow_server
    flags = ("--tracker", "mlflow", *PATIENT)
    run = tmp_path / "run"

    def has_step(step):
        return step in dict(server.history("train/loss"))

    # Killed at step 8, with the server three steps past the checkpoint.
    job = start(small_table(), tiny_data, run, *flags, ranks=2, faults=[{"do": "hang", "step": 8}])
    job.wait_for(lambda: has_step(7) and summary(run)["checkpoint_step"] == 5)
    job.kill()

    # The server dies, and training goes on to step 12. The server comes back, and is caught up with.
    run = on_a_new_machine(run)
    server.kill()
    job = start(small_table(), tiny_data, run, *flags, faults=[{"do": "hang", "step": 12}])
    try:
        job.wait_for("steps@11")
        job.wait_for("MLflow does not take this run's metrics")
        server.start()
        job.wait_for("MLflow has caught up")
        assert has_step(11)
    finally:
        job.kill()

    # The run ends in an outage, and the same command makes up for that.
    server.kill()
    assert "MLflow lacks the end of this run" in train(small_table(), tiny_data, run, *flags).output
    assert summary(run)["status"] == "done"
    server.start()
    assert "warning" not in train(small_table(), tiny_data, run, *flags).output

    (tracked,) = server.runs()
    # The server keeps a repeated step's first loss, which two ranks rounded otherwise than one.
    assert server.history("train/loss") == [(step, pytest.approx(loss)) for step, loss in logged(run, "train", "loss")]
    assert len(records(run, "train")) == 18
    assert server.history("eval/top1") == logged(run, "eval", "top1")
    parameters, tags = ({it["key"]: it["value"] for it in tracked["data"][kind]} for kind in ("params", "tags"))
    assert (tracked["info"]["status"], parameters["phases.1.batch_size"]) == ("FINISHED", "3")
    assert tags["result.weights_sha256"] == summary(run)["weights_sha256"]
