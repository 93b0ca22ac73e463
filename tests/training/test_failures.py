"""A failure ends the job, names its rank, and leaves no process behind (`Job.finish` checks that)."""

import json
import os
import signal
import socket

import pytest

import hvdtrain
from hvdtrain.runs.status import run_status
from tests import jobs
from tests.jobs import checkpoint, small_table, summary, train, write_table

pytestmark = pytest.mark.ranks

HOST = socket.gethostname()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "ranks", "fault", "message"),
    [
        (
            "mpirun",
            3,
            {"do": "raise", "rank": 2},
            f"rank 2 on {HOST} failed while training step 3: RuntimeError: the pl",
        ),
        ("mpirun", 2, {"do": "SIGKILL", "rank": 1}, f"rank 1 on {HOST} died"),
        ("mpirun", 2, {"do": "hang", "rank": 1, "at": "model"}, f"rank 1 on {HOST} hung"),
        ("mpirun", 2, {"do": "SIGSTOP", "rank": 0}, f"rank 0 on {HOST} has not answered"),
        ("mpirun", 2, {"do": "drift", "rank": 1}, f"weights of rank 1 on {HOST} differ"),
        ("gloo", 2, {"do": "raise", "rank": 1, "at": "model"}, "RuntimeError: the planted fault"),
        ("gloo", 2, {"do": "SIGKILL", "rank": 0}, f"rank 0 on {HOST} died"),
        ("gloo", 2, {"do": "hang", "rank": 0}, f"rank 0 on {HOST} hung"),
        ("gloo", 2, {"do": "SIGSTOP", "rank": 1}, f"rank 1 on {HOST} has not answered"),
    ],
    ids=lambda value: f"{value['do']}-{value['rank']}" if isinstance(value, dict) else str(value)[:6],
)
def test_a_faulty_rank_is_named(tiny_data, tmp_path, launcher, ranks, fault, message):
    table = small_table(model="tests.user_models:with_hook")
    how = {"ranks": ranks, "launcher": launcher}
    job = train(
        table, tiny_data, tmp_path / "run", "--hang_timeout", 8, faults=[fault | {"step": 3}], expect=None, **how
    )
    errors = [line for line in job.output.splitlines() if "hvdtrain: error:" in line]
    assert len(errors) == 1 and message in errors[0], job.output
    assert run_status(tmp_path / "run")["status"] == "failed"


@pytest.mark.slow
def test_a_slow_save_survives_and_takes_a_signal(tiny_data, tmp_path):
    faults = [{"do": "sleep", "seconds": 12, "at": "save"}, {"do": "SIGTERM", "at": "save"}]
    train(small_table(), tiny_data, tmp_path / "run", "--hang_timeout", 4, "--max_steps", 2, ranks=2, faults=faults)
    assert checkpoint(tmp_path / "run").state.step == 2


def test_training_does_not_wait_for_the_disk(tiny_data, tmp_path):
    log_dir = tmp_path / "run"
    faults = [{"do": "hang", "at": "save"}]
    job = jobs.start(
        small_table(), tiny_data, log_dir, "--save_checkpoints_steps", 2, "--slow_timeout", 60, faults=faults
    )
    job.wait_for("steps@4")
    assert not jobs.RunFolder(log_dir).checkpoints.listing()
    job.kill()


@pytest.mark.slow
def test_status_and_the_lock_follow_the_job(cli, tiny_data, tmp_path):
    log_dir = tmp_path / "run"
    table = write_table(tmp_path, small_table())
    job = jobs.start(table, tiny_data, log_dir, "--hang_timeout", 50, faults=[{"do": "hang", "step": 7}])
    job.wait_for("steps@6")
    assert cli("status", log_dir).startswith("running")
    with pytest.raises(hvdtrain.InputError, match=f"another job .process {job.process.pid}"):
        hvdtrain.train(table, data_dir=tiny_data, log_dir=log_dir, clear_log=True)
    job.wait_for(lambda: run_status(log_dir)["status"] == "stalled")
    os.kill(job.process.pid, signal.SIGKILL)
    job.finish(expect=None)
    assert cli("status", log_dir).startswith("failed at step 7")
    hvdtrain.train(table, data_dir=tiny_data, log_dir=log_dir, max_steps=8)
    assert cli("status", log_dir).startswith("stopped at step 8")
    hvdtrain.train(table, data_dir=tiny_data, log_dir=log_dir)
    assert json.loads(cli("status", log_dir, "--json"))["status"] == "done"


@pytest.mark.slow
def test_ranks_with_different_tables_refuse_to_start(tiny_data, tmp_path):
    flags = ["--strategy", write_table(tmp_path, small_table()), "--data_dir", tiny_data, "--log_dir", tmp_path / "run"]
    third = [":", "-np", 1, jobs.sys.executable, "-m", "hvdtrain", *flags, "--wdecay", 0.5]
    job = jobs.Job([*flags, *third], ranks=2).finish(expect=2)
    assert f"rank 2 on {HOST} differs from rank 0 on {HOST}: table weight_decay is 0.5, not 0.0002" in job.output


def test_a_scale_that_always_overflows_stops_with_advice(tiny_data, tmp_path):
    flags = {"data_dir": tiny_data, "log_dir": tmp_path / "run", "precision": "fp16", "save_checkpoints_steps": 1}
    table = write_table(tmp_path, small_table(ranks=1, eval={"every_epochs": 0}))
    hvdtrain.train(table, max_steps=3, **flags)
    with pytest.raises(hvdtrain.HvdtrainError, match="--loss_scale dynamic"):
        hvdtrain.train(table, loss_scale=1e12, **flags)
    assert (summary(tmp_path / "run")["status"], checkpoint(tmp_path / "run").state.step) == ("failed", 3)
    assert hvdtrain.train(table, loss_scale="dynamic", max_steps=30, **flags)["step"] == 30


def test_a_lasting_nan_stops_with_advice(tiny_data, tmp_path):
    table = small_table(ranks=1)
    table["phases"][1]["lr"] = 1e30
    with pytest.raises(hvdtrain.HvdtrainError, match="Lower the learning rate"):
        hvdtrain.train(write_table(tmp_path, table), data_dir=tiny_data, log_dir=tmp_path / "run")
    assert checkpoint(tmp_path / "run").state.step <= 60


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data_dir", "/no/such/folder"], ".json:5: /no/such/folder"),
        (["--log_dir", "/proc/run"], "--log_dir /proc/run: cannot be written"),
        (["--max_step", 3], "Did you mean --max_steps?"),
        (["--mom", 2], "--mom: momentum is 2.0"),
        (["--model", "resnet51"], "Did you mean resnet5"),
        (["--time_limit", "soon"], "expected a time such as"),
    ],
)
def test_bad_input_is_refused_before_training(cli, tiny_data, tmp_path, flags, message):
    table = write_table(tmp_path, small_table())
    assert message in cli("--strategy", table, "--data_dir", tiny_data, "--log_dir", tmp_path / "run", *flags, expect=2)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.slow
def test_a_taken_watchdog_port_ends_the_job(tiny_data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"HVDTRAIN_WATCHDOG_PORT": str(taken.getsockname()[1])}
        assert "cannot listen" in train(small_table(), tiny_data, tmp_path / "run", ranks=2, env=env, expect=2).output
