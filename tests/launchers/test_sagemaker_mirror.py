"""The uploader is played by the test: it leaves its marks, and an interruption loses some of the files."""

import itertools
import os
import shutil

import numpy as np
import pytest

from hvdtrain.errors import HvdtrainError
from hvdtrain.launchers.sagemaker_mirror import UploadedCopy
from hvdtrain.runs.checkpoint import FILES, Checkpoint, RunState
from hvdtrain.runs.folder import RunFolder


@pytest.fixture
def run(tmp_path):
    lock = (folder := RunFolder(tmp_path / "run")).claim()
    yield folder
    lock.release()


def save(run, step):
    state = RunState(0.0, {}, {}, {}, 1, [1], step=step)
    run.checkpoints.add(Checkpoint(state, {"model/w": np.full(3, step, np.float32)}, ""), keep=2)
    run.write_summary({"format": 1, "hvdtrain": "0", "checkpoint_step": step})


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def restored(uploaded, place):
    UploadedCopy(place, uploaded).restore()
    return RunFolder(place)


def test_the_copy_follows_the_run_with_no_rename_and_past_the_uploaders_marks(run, tmp_path, monkeypatch):
    mirror = UploadedCopy(run.path, uploaded := tmp_path / "uploaded")
    for step in (10, 20, 30):
        save(run, step)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.delattr(os, name)
            mirror.update()
        assert {name: content for name, content in files(uploaded).items() if "sagemaker" not in name} == files(
            run.path
        )
        for name in files(run.path):
            (uploaded / f"{name}.sagemaker-uploaded").touch()
    again = restored(uploaded, tmp_path / "again")
    assert files(again.path) == files(run.path)
    assert [step for step, _ in again.checkpoints.listing()] == [20, 30]


@pytest.mark.parametrize(
    "lost", [lost for count in (1, 2, 3, 4) for lost in itertools.combinations(FILES, count)], ids=str
)
def test_a_first_checkpoint_that_was_cut_short_is_a_new_start(run, tmp_path, capsys, lost):
    save(run, 10)
    shutil.copytree(run.path, uploaded := tmp_path / "uploaded")
    for name in lost:
        (uploaded / "checkpoints/step-00000010" / name).unlink()
    (mirror := UploadedCopy(tmp_path / "again", uploaded)).restore()
    mirror.update()
    assert "starts from step 0" in capsys.readouterr().err
    for folder in (RunFolder(tmp_path / "again"), RunFolder(uploaded)):
        assert (files(folder.checkpoints.path), folder.read_summary()) == ({}, {})


@pytest.mark.parametrize(("cut", "resumed"), [([20], 10), ([10, 20], None)])
def test_a_run_that_had_come_further_never_starts_over(run, tmp_path, cut, resumed):
    save(run, 10)
    save(run, 20)
    for step in cut:
        (run.checkpoints.path / f"step-{step:08}" / FILES[0]).unlink()
    checkpoint, problems = restored(run.path, tmp_path / "again").checkpoints.newest_whole()
    assert (checkpoint and checkpoint.state.step, len(problems)) == (resumed, len(cut))


def test_a_private_file_stays_private(run, tmp_path):
    save(run, 10)
    run.summary.chmod(0o600)
    UploadedCopy(run.path, tmp_path / "uploaded").update()
    assert RunFolder(tmp_path / "uploaded").summary.stat().st_mode & 0o777 == 0o600


def test_a_copy_that_failed_is_made_later(run, tmp_path):
    save(run, 10)
    (uploaded := tmp_path / "uploaded").touch()
    mirror = UploadedCopy(run.path, uploaded)
    with pytest.raises(HvdtrainError, match="cannot be copied"):
        mirror.update()
    uploaded.unlink()
    mirror.update()
    assert files(uploaded) == files(run.path)
