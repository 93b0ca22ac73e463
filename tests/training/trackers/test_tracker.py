"""The real forwarding process and the real clients, fed with made-up records."""

import json
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.options import TrainOptions
from hvdtrain.training.observers.trackers import forwarder
from hvdtrain.training.observers.trackers.content import TABLE_HASH, Point, TrackedRun, point_of
from hvdtrain.training.observers.trackers.tracker import Tracker
from tests.jobs import TIMEOUT
from tests.training.trackers.services import WandbStandIn, offline_runs, wait_until

RECORDS = [
    {"kind": "train", "step": 0, "loss": 3.0},
    {"kind": "train", "step": 1, "loss": 2.0},
    {"kind": "eval", "step": 2, "top1": 0.5},
    {"kind": "train", "step": 2, "loss": 1.0},
    {"kind": "samples", "step": 2, "indices": [1, 2]},
    {"kind": "train", "step": 3, "loss": 0.5},
]
ROWS = [(0, 3.0, None), (1, 2.0, None), (2, None, 0.5), (2, 1.0, None), (3, 0.5, None)]
LOSSES = [(step, loss) for step, loss, _ in ROWS if loss]


def keeps(record):
    return record["kind"] != "samples"


def one_start(service, saved, new, rate=0.1, timeout=TIMEOUT, **result):
    options = TrainOptions(log_dir=Path("runs/first"), tracker=service, tracker_timeout=timeout)
    state = RunState(1.7e9, {"phases": [{"lr": rate}], "model_options": {"a'b": 1}}, {}, {}, 1, [])
    summary = {"hvdtrain": "1", "data_dir": "data", "world_size": 2, "total_steps": 4}
    tracker = Tracker(options, state, summary, "".join(json.dumps(record) + "\n" for record in saved), keeps)
    for record in new:
        tracker.on_record(record)
    tracker.on_end(summary | result)
    tracker.close()


def fail_then_resume(service):
    """The first start gets as far as an evaluation, which is past its checkpoint."""
    one_start(service, [], RECORDS[:3], status="failed", error="a fault")
    one_start(service, RECORDS[:1], RECORDS[1:], status="done", eval={"top1": 0.5})


def diverge_then_rewind(service):
    """The last start has nothing to add."""
    one_start(service, [], [RECORDS[0], RECORDS[1] | {"loss": 1e9}], status="failed", diverged=True)
    one_start(service, RECORDS[:1], RECORDS[1:], rate=0.01, status="done")
    one_start(service, RECORDS, [], rate=0.01, status="done")


def as_rows(rows):
    return [(row["step"], row.get("train/loss"), row.get("eval/top1")) for row in rows]


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    return MlflowClient()


def mlflow_runs(client):
    return client.search_runs([it.experiment_id for it in client.search_experiments()])


def losses(client, run):
    return [(it.step, it.value) for it in client.get_metric_history(run.info.run_id, "train/loss")]


@pytest.fixture
def wandb(monkeypatch):
    with WandbStandIn() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.address)
        yield server
        server.shutdown()


def test_mlflow_gets_each_step_once_and_a_changed_parameter(mlflow):
    fail_then_resume("mlflow")
    one_start("mlflow", RECORDS, [], rate=0.01, status="done", eval={"top1": 0.5})
    (run,) = mlflow_runs(mlflow)
    assert losses(mlflow, run) == LOSSES
    assert run.data.params["phases.0.lr"] == "0.1"
    tags = run.data.tags
    assert (tags["changed.phases.0.lr"], tags["result.eval.top1"], tags.get("result.error")) == ("0.01", "0.5", None)


def test_mlflows_given_run_is_used_until_a_rewind_needs_a_clean_one(mlflow, monkeypatch, capfd):
    given = mlflow.create_run(mlflow.create_experiment("theirs"))
    monkeypatch.setenv("MLFLOW_RUN_ID", given.info.run_id)
    diverge_then_rewind("mlflow")
    (clean,) = [run for run in mlflow_runs(mlflow) if run.info.run_id != given.info.run_id]
    assert (losses(mlflow, given), losses(mlflow, clean)) == ([(0, 3.0), (1, 1e9)], LOSSES)
    assert (clean.data.tags["mlflow.parentRunId"], clean.data.params["phases.0.lr"]) == (given.info.run_id, "0.01")
    assert "MLFLOW_RUN_ID" in capfd.readouterr().err


def test_wandb_online_goes_on_after_the_last_row_that_the_server_has_also_on_sagemaker(wandb, monkeypatch):
    monkeypatch.setenv("SM_TRAINING_ENV", "{}")
    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    fail_then_resume("wandb")
    (run_id,) = wandb.runs
    assert as_rows(wandb.rows(run_id)) == ROWS
    result = json.loads(wandb.runs[run_id].summary)
    assert (result["result.status"], result.get("result.error")) == ("done", None)


@pytest.mark.slow
@pytest.mark.parametrize("given", ["", "theirs"])
def test_wandb_gets_a_clean_run_after_a_rewind(wandb, monkeypatch, given):
    if given:
        monkeypatch.setenv("WANDB_RUN_ID", given)
    diverge_then_rewind("wandb")
    diverged, clean = wandb.runs
    assert diverged == (given or clean.removesuffix("-2"))
    assert (as_rows(wandb.rows(diverged))[-1], as_rows(wandb.rows(clean))) == ((1, 1e9, None), ROWS)


@pytest.mark.parametrize(
    ("tracked", "next_row", "is_rewind"),
    [
        ({TABLE_HASH: "now"}, 30, False),  # killed
        ({}, 30, False),  # by a release that sent no hash
        ({TABLE_HASH: "shorter", "result.checkpoint_step": "10"}, 20, False),  # done, and then given more steps
        ({TABLE_HASH: "faster"}, 30, True),
        ({TABLE_HASH: "now", "result.diverged": True}, 30, True),
        ({TABLE_HASH: "now", "result.diverged": True}, 15, True),  # the tracker was down while the run overtook it
        ({TABLE_HASH: "now", "result.checkpoint_step": "15"}, 30, True),  # the newest checkpoint was deleted
    ],
)
def test_only_steps_that_will_differ_make_a_rewind(tracked, next_row, is_rewind):
    run = TrackedRun("id", "name", 0.0, {}, {TABLE_HASH: "now"}, step=10, next_row=20)
    assert run.is_rewind_of(tracked, next_row) == is_rewind


def test_the_clients_start_with_their_reports_to_their_makers_off(monkeypatch):
    switches = {"mlflow": ("MLFLOW_DISABLE_TELEMETRY", "true"), "wandb": ("WANDB_ERROR_REPORTING", "false")}
    for service, (name, off) in switches.items():
        monkeypatch.delenv(name)
        with mock.patch("subprocess.Popen", side_effect=OSError) as start, pytest.raises(OSError):
            one_start(service, [], [])
        assert start.call_args.kwargs["env"][name] == off


def test_wandb_offline_leaves_one_whole_run():
    fail_then_resume("wandb")
    (run,) = offline_runs()
    assert as_rows(run["rows"]) == ROWS
    assert (run["config"]["phases.0.lr"], run["summary"]["result.eval.top1"], run["exit_code"]) == (0.1, 0.5, 0)


@pytest.mark.parametrize("service", ["mlflow", "wandb"])
def test_a_server_that_never_answers_blocks_nothing_and_leaves_nothing(service, mute_server, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_MODE", "online")
    before = psutil.Process().children(recursive=True)
    options = TrainOptions(log_dir=Path("run"), tracker=service, tracker_timeout=0.1)
    summary = {"hvdtrain": "1", "data_dir": "data", "world_size": 2, "total_steps": 4, "status": "done"}
    tracker = Tracker(options, RunState(1.7e9, {}, {}, {}, 1, []), summary, "", keeps)
    mute_server.settimeout(TIMEOUT)
    with mute_server.accept()[0]:
        started = set(psutil.Process().children(recursive=True)) - set(before)
        for process in started:
            process.suspend()  # so that the pipe fills
        for step in range(5000):
            tracker.on_record({"kind": "train", "step": step, "loss": 1.0})
        tracker.on_end(summary)
        tracker.close()
    assert "lacks the end of this run" in capfd.readouterr().err
    wait_until(lambda: not any(map(is_alive, started)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@given(st.lists(st.booleans(), max_size=30))
def test_whichever_calls_fail_no_point_is_lost_before_a_success_is_claimed(failures):
    inbox = forwarder.Inbox()
    faults = iter(failures)
    taken = set()
    results = []
    points = [Point("train", step, 0, {}) for step in range(8)]

    def call(effect):
        if next(faults, False):
            raise OSError("down")
        return effect()

    def next_point(pause):
        inbox.points.put(points[len(offered)])
        offered.append(pause)
        if len(offered) == len(points):
            inbox.is_complete.set()

    offered = []
    inbox.is_complete.wait = next_point
    writer = SimpleNamespace(
        connect=lambda: call(lambda: "here"),
        add=lambda new: call(lambda: taken.update(point.step for point in new)),
        finish=lambda result: call(lambda: results.append(result)),
    )
    is_whole = forwarder.forward(inbox, writer, "It", lambda message: None)
    assert is_whole == bool(results) and max(offered) <= 30
    assert taken == set(range(len(points) if is_whole else len(taken)))


def test_every_number_of_a_record_is_a_metric():
    record = {"kind": "eval", "step": 7, "loss": None, "new": 2, "by_view": {"left": 0.5}, "ok": True, "time": "noon"}
    assert point_of(record, 1.0) == Point("eval", 7, 1.0, {"eval/new": 2, "eval/by_view.left": 0.5})


def test_mlflow_without_an_address_is_refused_before_anything_starts(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert "MLFLOW_TRACKING_URI" in cli("--tracker", "mlflow", "--log_dir", tmp_path / "run", expect=2)
    assert not (tmp_path / "run").exists()
