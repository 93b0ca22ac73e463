"""A small real job, in a folder whose name no launcher may mangle."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from hvdtrain.runs.folder import RunFolder
from tests.launchers.machines import wait_until
from tests.processes import kill_each, marked_processes

HVDTRAIN = [sys.executable, "-m", "hvdtrain"]
AWKWARD_NAME = """Zoë's "run" $HOME; `x` #1"""
STEPS = 300
TABLE = {
    "ranks": 2,
    "model": "mlp",
    "synthetic": {"features": 8, "train": STEPS * 8, "validation": 50},
    "phases": [{"epoch": [0, 1], "lr": 0.05, "lr_method": "constant", "batch_size": 4}],
}


class Bench:
    def __init__(self, folder):
        self.folder = folder / AWKWARD_NAME
        self.folder.mkdir()
        self.run = self.folder / "run"
        self.table = self.folder / "table.json"
        self.table.write_text(json.dumps(TABLE))
        self.slow_steps = self.folder / "slow-steps"
        self.held_saves = self.folder / "held-saves"
        self.flags = ["--strategy", str(self.table), "--log_samples", "--save_checkpoints_steps", "10"]
        self.flags += ["--device", "cpu", "--log_dir", str(self.run)]
        self.environment = {
            **os.environ,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(Path(__file__).with_name("brakes")),
            "HVDTRAIN_TEST_BRAKES": str(self.folder),
        }
        self.is_quiet = False
        self._jobs = []

    def start(self, *words, machine=None, **variables):
        log = self.folder / f"output-{len(self._jobs)}.txt"
        self._jobs.append(job := Job(words, self.folder, self.environment | variables, log, machine))
        return job

    def launch(self, *flags, train=(), machine=None):
        return self.start(*HVDTRAIN, "launch", *flags, "--", *self.flags, *train, machine=machine)

    def processes(self, *variables):
        """All that were started from here, wherever they have got to, or those of them with one of `variables` set."""
        return marked_processes("HVDTRAIN_TEST_BRAKES", str(self.folder), variables)

    def ranks(self):
        return self.processes("OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK")

    def kill_all(self):
        kill_each(self.processes())

    def close(self):
        self.kill_all()
        for job in self._jobs:
            job.process.wait()
            if not self.is_quiet:
                print(job.output)  # pytest shows it if the test failed


class Job:
    def __init__(self, words, cwd, environment, log, machine):
        self._log = log
        self._has_wrapper = machine is not None or words[0] == "unshare"
        command = machine.command(words, cwd) if machine else words
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    @property
    def output(self):
        return self._log.read_text()

    def signal(self, number):
        process = psutil.Process(self.process.pid)
        (process.children()[0] if self._has_wrapper else process).send_signal(number)

    def wait_until(self, condition, what):
        wait_until(lambda: condition() or self.process.poll() is not None, what)
        assert condition(), f"the job ended before {what}"

    def wait_for_checkpoint(self, run, after=0):
        self.wait_until(lambda: newest_step(run) > after, f"a checkpoint in {run}")

    def finish(self):
        wait_until(lambda: self.process.poll() is not None, "the job to end")
        return self.process.returncode


def newest_step(run):
    return max((step for step, _ in RunFolder(run).checkpoints.listing()), default=0)


def summary(run):
    return json.loads((run / "summary.json").read_text())


def samples(run):
    return [(line["step"], line["indices"]) for line in RunFolder(run).read_metrics() if line["kind"] == "samples"]


def outcome(run):
    """Equal for two runs that did the same arithmetic on the same samples."""
    return summary(run)["status"], summary(run)["weights_sha256"], samples(run)
