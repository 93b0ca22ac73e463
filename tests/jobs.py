"""Starts real training jobs, and reads what they leave."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
from PIL import Image

from hvdtrain.runs.checkpoint_store import open_checkpoints
from hvdtrain.runs.folder import RunFolder
from tests.processes import kill_each, marked_processes

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
TIMEOUT = 400
_MARK = "HVDTRAIN_TEST_JOB"


def write_pictures(root, counts, classes=4, seed=0):
    """Class folders of noisy pictures whose colour gives the class away."""
    random = np.random.default_rng(seed)
    colours = np.array([[200, 60, 60], [60, 200, 60], [60, 60, 200], [200, 200, 60], [60, 200, 200], [200, 60, 200]])
    for split, count in counts.items():
        for number in range(count):
            pixels = colours[number % classes] + random.normal(0, 40, (*random.integers(24, 40, 2), 3))
            file = root / split / f"class{number % classes}" / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)
    return root


def jpeg_of(pixels, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", **{"quality": 95, **options})
    return buffer.getvalue()


def small_table(**changes):
    """On the `tiny_data` fixture: 10 steps at 12 px, then 8 at 16 px, with evaluations at steps 5, 10 and 18."""
    return {
        "ranks": 6,
        "model": "tests.user_models:small",
        "every_phase": {"data_dir": "24"},
        "phases": [
            {"epoch": [0, 2], "lr": [0.02, 0.1], "batch_size": 5, "image_size": 12},
            {"epoch": [2, 3], "lr": [0.1, 0.01], "lr_method": "exp", "batch_size": 3, "image_size": 16},
        ],
        "eval": {"batch_size": 16},
    } | changes


def write_table(folder, table):
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"table-{uuid.uuid4().hex[:6]}.json"
    file.write_text(json.dumps(table, indent=1))
    return file


def launcher_words(launcher, ranks):
    if launcher == "mpirun":
        return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
    if launcher == "two hosts":  # Horovod takes two names of this machine for two machines
        return [*launcher_words("gloo", ranks), "--network-interface", "lo", "-H", "localhost:1,127.0.0.1:1"]
    return [str(BIN / "horovodrun"), *(["--gloo"] if launcher == "gloo" else []), "-np", str(ranks)]


class Job:
    """`faults` is described in tests/faults.py."""

    def __init__(self, words, ranks=1, launcher="mpirun", faults=None, env=None, cwd=ROOT, module="hvdtrain"):
        self._mark = uuid.uuid4().hex
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "tests.faults" if faults else module, *map(str, words)]
        environment = os.environ | {
            _MARK: self._mark,
            "FAULTS": json.dumps(faults),
            "PYTHONPATH": str(ROOT),
            "PYTHONDONTWRITEBYTECODE": "",
            "PATH": f"{BIN}:{os.environ['PATH']}",
        }
        self.process = subprocess.Popen(
            [*(launcher_words(launcher, ranks) if ranks > 1 else []), *command],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=environment | (env or {}),
            cwd=cwd,
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def processes(self):
        return marked_processes(_MARK, self._mark)

    def wait_for(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not (condition in self.output if isinstance(condition, str) else condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise AssertionError(f"the job ended or timed out first:\n{self.output}")
            time.sleep(0.02)

    def finish(self, expect=0):
        """`expect=None` takes any failure."""
        try:
            code = self.process.wait(TIMEOUT)
            deadline = time.monotonic() + 10
            while (left := self.processes()) and time.monotonic() < deadline:
                time.sleep(0.2)
        finally:
            self.kill()
        assert code != 0 if expect is None else code == expect, f"exit code {code}:\n{self.output}"
        assert not left, f"left behind: {left}"
        return self

    def kill(self):
        kill_each(self.processes())
        self.process.wait()


def start(table, data_dir, log_dir, *flags, **how):
    strategy = write_table(log_dir.parent, table) if isinstance(table, dict) else table
    words = ["--strategy", strategy, "--data_dir", data_dir, "--log_dir", log_dir, "--display_every", 1, *flags]
    return Job(words, **how)


def train(table, data_dir, log_dir, *flags, expect=0, **how):
    return start(table, data_dir, log_dir, *flags, **how).finish(expect)


def summary(log_dir):
    return RunFolder(log_dir).read_summary()


def records(log_dir, kind):
    return [record for record in RunFolder(log_dir).read_metrics() if record["kind"] == kind]


def checkpoint(log_dir, which="latest"):
    return next(open_checkpoints(log_dir, str(which)))
