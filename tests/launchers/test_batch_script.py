"""Runs the sbatch script with stand-ins for srun and scontrol."""

import json
import os
import subprocess

import pytest

from hvdtrain.runs.folder import RunFolder


@pytest.fixture
def run_script(cli, tmp_path):
    flags = ["--strategy", "mlp-synthetic", "--device", "cpu", "--log_dir", tmp_path / "run", "--clear_log"]
    cli("launch", "--slurm", "-np", 2, "--restarts", 1, "--script", tmp_path / "job", "--", *flags)
    (tmp_path / "run").mkdir()

    def run(status, job=7):
        """Returns the last word of each call."""
        stand_ins = f'srun() {{ echo "${{@: -1}}"; return {status}; }}; scontrol() {{ echo "$1"; }}; . "$0"'
        command = ["bash", "-c", stand_ins, tmp_path / "job"]
        variables = os.environ | {"SLURM_JOB_ID": str(job)}
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60).stdout.split()

    return run


def test_restarts_and_requeues_share_one_clearing_and_another_job_has_its_own(run_script):
    first, restart = run_script(status=1)
    assert first.startswith("--clear_once=") and [first] == [restart] == run_script(status=0)
    assert run_script(status=0, job=8) != [first]


def test_only_the_stop_file_prevents_a_requeue(run_script, tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.summary.write_text(json.dumps({"worst_classes": [{"name": "the stop file"}]}))
    assert run_script(status=75)[-1] == "requeue"
    folder.obeyed_stop_file.touch()
    assert "requeue" not in run_script(status=75)
