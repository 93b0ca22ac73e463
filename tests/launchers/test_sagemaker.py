import json
import re
import runpy
import shutil
import signal
import sys
from unittest import mock

import pytest

from hvdtrain.cli import main
from hvdtrain.locations import launch_dir
from tests.launchers.bench import TABLE, newest_step, outcome, summary
from tests.launchers.machines import ADDRESSES

pytestmark = pytest.mark.ranks

HYPERPARAMETERS = {
    "strategy": repr(TABLE),
    "log_samples": "True",
    "clear_log": "true",
    "save_checkpoints_steps": "10",
    "device": '"cpu"',
    "sagemaker_container_log_level": "20",
}


class Container:
    def __init__(self, bench, host="algo-1", hosts=("algo-1",), machine=None):
        self._bench = bench
        self._machine = machine
        self._resources = {"current_host": host, "hosts": hosts, "network_interface_name": "eth0"}
        self.root = bench.folder / host
        self.run = self.root / "checkpoints" / "imagenet_resnet"

    def start(self, checkpoints=None, **hyperparameters):
        """On a new instance, to which SageMaker restores only the checkpoints."""
        shutil.rmtree(self.root, ignore_errors=True)
        for folder in ("input/config", "input/data/training", "model", "output"):
            (self.root / folder).mkdir(parents=True)
        if checkpoints:
            shutil.copytree(checkpoints, self.root / "checkpoints")
        (self.root / "input/config/resourceconfig.json").write_text(json.dumps(self._resources))
        given = HYPERPARAMETERS | hyperparameters
        assert all(re.fullmatch(".{0,2500}", value) for value in given.values())  # what CreateTrainingJob takes
        (self.root / "input/config/hyperparameters.json").write_text(json.dumps(given))
        entry = launch_dir() / "entrypoint.sh"
        return self._bench.start(entry, "train", machine=self._machine, SAGEMAKER_BASE_DIR=str(self.root))


def interrupt_and_continue(bench, containers, **hyperparameters):
    """Returns the first host's output after the interruption."""
    first = containers[0]
    bench.slow_steps.touch()
    jobs = [container.start(**hyperparameters) for container in reversed(containers)]
    jobs[-1].wait_for_checkpoint(first.run)
    (first.run / "summary.json.sagemaker-uploading").symlink_to("gone by the time it is opened")
    for job in jobs:
        job.signal(signal.SIGTERM)
    assert [job.finish() for job in jobs] == [75] * len(jobs)
    assert summary(first.run)["step"] == newest_step(first.run)
    assert not (first.root / "output" / "failure").exists()
    bench.slow_steps.unlink()
    (first.run / "summary.json.sagemaker-uploading").unlink()
    uploaded = (first.root / "checkpoints").rename(bench.folder / "s3")
    jobs = [container.start(uploaded, **hyperparameters) for container in containers]
    assert [job.finish() for job in jobs] == [0] * len(jobs)
    assert "steps@0 " not in jobs[0].output
    return jobs[0].output


@pytest.mark.slow
def test_one_host_continues_after_a_spot_interruption(bench, straight_run):
    container = Container(bench)
    output = interrupt_and_continue(bench, [container], ranks_per_host="2")
    assert outcome(container.root / "model" / "imagenet_resnet") == outcome(straight_run)
    assert list((container.root / "model").rglob("saved_model.pb"))

    definitions = runpy.run_path(launch_dir() / "sagemaker_estimator.py")["METRIC_DEFINITIONS"]
    metrics = {metric["Name"]: float(re.findall(metric["Regex"], output)[-1]) for metric in definitions}
    assert metrics["validation:top1"] == pytest.approx(100 * summary(container.run)["eval"]["top1"], abs=1e-3)
    assert metrics["validation:loss"] == pytest.approx(summary(container.run)["eval"]["loss"], abs=1e-2)
    assert metrics["train:learning_rate"] == TABLE["phases"][0]["lr"]


@pytest.mark.long
def test_two_hosts_continue_after_a_spot_interruption(network, bench, straight_run):
    containers = [Container(bench, machine.name, list(ADDRESSES), machine) for machine in (network.a, network.b)]
    interrupt_and_continue(bench, containers)
    assert outcome(containers[0].root / "model" / "imagenet_resnet") == outcome(straight_run)
    assert list((containers[1].root / "model").iterdir()) == []


@pytest.mark.parametrize(
    ("hyperparameters", "reason"),
    [({"sede": "1"}, "Did you mean --seed"), ({"model": "no_such_module:model"}, "no_such_module")],
)
def test_the_reason_for_a_failure_is_written_for_sagemaker(bench, hyperparameters, reason):
    container = Container(bench)
    assert container.start(**hyperparameters).finish() == 2
    assert reason in (container.root / "output" / "failure").read_text()[:1024]


@pytest.mark.parametrize(
    ("mode", "code", "said"), [("File", 0, ""), ("FastFile", 0, "--stage_dir"), ("Pipe", 2, "Pipe")]
)
def test_data_that_sagemaker_streams_is_copied_first(tmp_path, monkeypatch, capsys, mode, code, said):
    (tmp_path / "input/config").mkdir(parents=True)
    (tmp_path / "input/config/inputdataconfig.json").write_text(json.dumps({"training": {"TrainingInputMode": mode}}))
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(tmp_path))
    assert main(["launch", "--sagemaker", "--dry_run", "--", "--keep_checkpoints", "1"]) == code
    output = "".join(capsys.readouterr())
    assert said in output
    assert ("--stage_dir" in output) == (mode == "FastFile")
    assert code or "--keep_checkpoints=2" in output


@pytest.mark.parametrize("slash", ["", "/"])
def test_the_estimator_names_folders_and_not_prefixes(monkeypatch, slash):
    monkeypatch.setitem(sys.modules, "sagemaker.estimator", sdk := mock.Mock())
    monkeypatch.setattr(sys, "argv", ["estimator", "image", "role", f"s3://b/data{slash}", f"s3://b/run{slash}"])
    runpy.run_path(launch_dir() / "sagemaker_estimator.py", run_name="__main__")
    assert sdk.Estimator.call_args.kwargs["checkpoint_s3_uri"] == "s3://b/run/checkpoints/"
    sdk.Estimator().fit.assert_called_once_with({"training": "s3://b/data/"})


def test_the_estimator_sends_a_table_file_as_a_channel(monkeypatch, tmp_path):
    (table := tmp_path / "mine.yaml").write_text("model: resnet50\n" + "# a remark\n" * 300)
    for module in ("sagemaker.estimator", "sagemaker.s3"):
        monkeypatch.setitem(sys.modules, module, mock.Mock())
    upload = sys.modules["sagemaker.s3"].S3Uploader.upload
    estimator = sys.modules["sagemaker.estimator"].Estimator
    monkeypatch.setattr(sys, "argv", ["estimator", "image", "role", "s3://b/data", "s3://b/run", f"--strategy={table}"])
    runpy.run_path(launch_dir() / "sagemaker_estimator.py", run_name="__main__")
    upload.assert_called_once_with(str(table), "s3://b/run/table")
    assert estimator.call_args.kwargs["hyperparameters"] == {"strategy": "/opt/ml/input/data/table/mine.yaml"}
    estimator().fit.assert_called_once_with({"training": "s3://b/data/", "table": upload.return_value})


@pytest.mark.slow
def test_script_mode_trains_as_the_toolkit_starts_it(bench, straight_run):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2", "--tag-output", "-bind-to", "none"]
    script = [sys.executable, "-m", "mpi4py", launch_dir() / "sagemaker_script.py"]
    added = ["--clear_log", "True", "--model_dir", "s3://bucket/job/model"]
    assert bench.start(*mpirun, *script, *bench.flags, *added).finish() == 0
    assert outcome(bench.run) == outcome(straight_run)
