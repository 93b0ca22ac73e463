"""An interrupted run is the uninterrupted run."""

import os
import re
import resource
import shutil
import subprocess
import sys

import pytest

import hvdtrain
from hvdtrain.datasets.prepare.pipeline import prepare
from tests import jobs
from tests.jobs import checkpoint, records, small_table, summary, train, write_pictures, write_table
from tests.training.conftest import DEMANDING, FLAGS

pytestmark = pytest.mark.ranks

JITTER = {"do": "jitter"}


def without_times(log_dir):
    kept = ("kind", "step", "loss", "top1", "lr", "indices", "number")
    lines = re.findall(r"^Log @\w+: .*?steps?@ *\d+", (log_dir / "hvd_train.txt").read_text(), re.MULTILINE)
    return lines, [[record.get(key) for key in kept] for record in jobs.RunFolder(log_dir).read_metrics()]


@pytest.mark.slow
def test_every_kind_of_stop_resumes_exactly(tiny_data, tmp_path, straight):
    log_dir = tmp_path / "run"

    def go(*flags, fault=None, expect=75):
        train(
            DEMANDING,
            tiny_data,
            log_dir,
            *FLAGS,
            *flags,
            ranks=3,
            faults=[JITTER, *filter(None, [fault])],
            expect=expect,
        )
        return summary(log_dir)["status"], summary(log_dir)["step"], summary(log_dir)["reason"]

    assert go(fault={"do": "SIGINT", "at": "start", "rank": 1}) == ("stopped", 0, "SIGINT")
    assert go(fault={"do": "SIGTERM", "step": 1, "rank": 2}) == ("stopped", 2, "SIGTERM")  # within an epoch
    assert go(fault={"do": "SIGUSR1", "at": "eval", "rank": 1}) == ("stopped", 5, "SIGUSR1")
    assert not records(log_dir, "eval")
    assert go("--max_steps", 10, expect=0) == ("stopped", 10, "--max_steps")  # between the phases
    assert go(expect=0) == ("done", 18, "the end of the table")
    assert summary(log_dir)["weights_sha256"] == summary(straight)["weights_sha256"]
    assert without_times(log_dir) == without_times(straight)
    assert summary(log_dir)["best"] == summary(straight)["best"]
    times = [record["seconds"] for record in records(log_dir, "train")]
    assert times == sorted(times)


@pytest.mark.long
def test_fp16_with_dynamic_scaling_resumes_exactly(tiny_data, tmp_path):
    table = small_table(model="tests.user_models:with_hook", precision="fp16", loss_scale="dynamic")
    how = {"ranks": 3, "faults": [JITTER, {"do": "overflow", "at": "model", "rank": 2, "step": 4}]}
    train(table, tiny_data, tmp_path / "straight", *FLAGS, **how)
    train(table, tiny_data, tmp_path / "run", *FLAGS, "--max_steps", 7, **how)
    train(table, tiny_data, tmp_path / "run", *FLAGS, **how)
    assert summary(tmp_path / "run")["weights_sha256"] == summary(tmp_path / "straight")["weights_sha256"]
    assert checkpoint(tmp_path / "run").tensors["counters/dynamic_loss_scale"] < 2**15


@pytest.mark.long
def test_other_rank_counts_see_the_same_samples(tiny_data, tmp_path):
    table = small_table(ranks=None)  # settled as 2 at the first start
    for ranks, flags in [(2, ["--max_steps", 7]), (3, ["--max_steps", 33]), (1, [])]:
        train(table, tiny_data, tmp_path / "run", "--log_samples", *flags, ranks=ranks)
    train(table, tiny_data, tmp_path / "straight", "--log_samples", "--num_gpus", 2)
    for kind, field in (("samples", "indices"), ("train", "lr")):
        resumed, straight = ([it[field] for it in records(tmp_path / name, kind)] for name in ("run", "straight"))
        assert len(resumed) == 55 and resumed == straight
    assert checkpoint(tmp_path / "run").state.splits == [2, 2]


@pytest.mark.long
def test_kills_at_random_moments(tmp_path):
    command = [sys.executable, "-m", "tests.kill_storm", "--kills", "3", "--ranks", "2", "--dir", tmp_path]
    result = subprocess.run(command, cwd=jobs.ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_two_ranks_resume_exactly_with_deterministic_kernels(tiny_data, tmp_path):
    table = small_table(model="tests.user_models:only_deterministic")
    flags = [*FLAGS, "--deterministic", "--xla"]
    train(table, tiny_data, tmp_path / "straight", *flags, "--cache_gb", 0, ranks=2)
    train(table, tiny_data, tmp_path / "run", *flags, "--max_steps", 7, "--input_workers", 1, "--cache_gb", 1, ranks=2)
    train(table, tiny_data, tmp_path / "run", *flags, "--device_cache_gb", 1, ranks=2)
    assert summary(tmp_path / "run")["weights_sha256"] == summary(tmp_path / "straight")["weights_sha256"]
    assert without_times(tmp_path / "run") == without_times(tmp_path / "straight")


@pytest.mark.slow
def test_a_batch_that_was_split_for_memory_stays_split_when_there_is_more(tiny_data, tmp_path, monkeypatch):
    from tests import user_models

    table = write_table(tmp_path, small_table(model="tests.user_models:on_this_machine", eval={"batch_size": 2}))

    def run(name, model, pixels, **flags):
        monkeypatch.setattr(user_models, "on_this_machine", lambda classes: model(classes, pixels), raising=False)
        return hvdtrain.train(table, data_dir=tiny_data, log_dir=tmp_path / name, **flags)["weights_sha256"]

    run("moved", user_models.greedy, 5 * 12 * 12, max_steps=3)  # before the phase that does not fit
    assert checkpoint(tmp_path / "moved").state.splits == [1, 2]
    resumed = run("moved", user_models.fussy, 10**6)
    assert resumed == run("small", user_models.fussy, 5 * 12 * 12) != run("large", user_models.fussy, 10**6)


@pytest.fixture
def stopped(tiny_data, tmp_path):
    """Trains in this process. It has checkpoints at steps 2 and 4."""

    def resume(table=None, **flags):
        strategy = write_table(tmp_path, table or small_table())
        return hvdtrain.train(
            strategy, **{"data_dir": tiny_data, "log_dir": tmp_path / "run", "display_every": 1} | flags
        )

    resume(max_steps=4, save_checkpoints_steps=2)
    return resume


def test_a_damaged_checkpoint_falls_back_and_never_starts_over(stopped, tmp_path, capfd):
    folder = tmp_path / "run/checkpoints"
    expected = summary(tmp_path / "run")["weights_sha256"]
    os.truncate(folder / "step-00000004/tensors.safetensors", 100)
    assert stopped(max_steps=4)["weights_sha256"] == expected
    assert "Falling back to the checkpoint of step 2" in capfd.readouterr().err
    assert [record["step"] for record in records(tmp_path / "run", "train")] == [0, 1, 2, 3]

    for state in folder.glob("step-*/state.json"):
        state.unlink()
    for _ in range(2):
        with pytest.raises(hvdtrain.InputError, match="no checkpoint is whole"):
            stopped()
    shutil.rmtree(folder)
    with pytest.raises(hvdtrain.InputError, match="checkpoint of step 4 is gone"):
        stopped()


def test_changes_are_refused_unless_they_lie_ahead(stopped, tmp_path):
    before = summary(tmp_path / "run")
    prepare(write_pictures(tmp_path / "source", {"train": 150, "val": 101}, seed=1), tmp_path / "other", [24])
    for change, message in [
        ({"wdecay": 0.1}, r"weight_decay: was 0\.0002, now 0\.1"),
        ({"model": "resnet8"}, "model: was tests.user_models:small, now resnet8"),
        ({"data_dir": tmp_path / "other"}, "data 24/train: was 150 images"),
    ]:
        with pytest.raises(hvdtrain.InputError, match=message):
            stopped(**change)
    assert summary(tmp_path / "run") == before
    table = small_table()
    table["phases"][1] |= {"epoch": [2, 4], "image_size": 20}
    assert stopped(table)["step"] == 26


def test_a_full_disk_loses_no_checkpoint(stopped, tiny_data, tmp_path):
    size = (tmp_path / "run/checkpoints/step-00000004/tensors.safetensors").stat().st_size
    job = jobs.start(small_table(), tiny_data, tmp_path / "run", "--keep_checkpoints", 1, "--verbosity", 0)
    resource.prlimit(job.process.pid, resource.RLIMIT_FSIZE, (size - 1, size - 1))
    assert "cannot be written" in job.finish(expect=1).output
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-00000002", "step-00000004"]
    assert stopped()["status"] == "done"


def test_stop_file_time_limit_callback_and_target(stopped, tmp_path):
    (tmp_path / "run/STOP").touch()
    assert stopped()["reason"] == "the stop file"
    assert stopped(time_limit=0.001)["reason"] == "the time limit"
    assert (
        stopped(callback=lambda record: record["step"] == 6, save_checkpoints_minutes=1e-6, keep_checkpoints=0)["step"]
        == 8
    )
    assert checkpoint(tmp_path / "run", 7).state.step == 7
    result = stopped(target_top1="50%")
    assert (result["status"], result["step"], result["target"]["step"]) == ("done", 10, 10)
    assert 0 < result["target"]["seconds"] <= result["clock"]["total"]


def test_clear_log_deletes_only_what_hvdtrain_wrote(stopped, tmp_path):
    own = [tmp_path / "run" / name for name in ("notes.txt", "checkpoints/mine.h5", "events.out.tfevents.1.other")]
    for file in own:
        file.write_text("mine")
    with pytest.raises(hvdtrain.InputError):
        stopped(clear_log=True, data_dir=tmp_path / "mistyped")
    assert checkpoint(tmp_path / "run").state.step == 4
    assert stopped(clear_log=True, max_steps=1, wdecay=0)["step"] == 1
    assert [file.read_text() for file in own] == ["mine"] * 3
    assert [step for step, _ in jobs.RunFolder(tmp_path / "run").checkpoints.listing()] == [1]
