"""The same table gives the same run on any number of ranks, under any launcher."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest

from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.engine.learner import MOVING
from hvdtrain.runs.checkpoint_store import open_checkpoints
from hvdtrain.strategy.loading import load_table
from tests import jobs
from tests.jobs import checkpoint, records, small_table, summary, train
from tests.models.tiny import TINY
from tests.training.conftest import FLAGS

pytestmark = pytest.mark.ranks


def assert_same_weights(first, second, tolerance=2e-4):
    for name, tensor in checkpoint(first).group("model").items():
        np.testing.assert_allclose(checkpoint(second).group("model")[name], tensor, tolerance, tolerance, err_msg=name)


@pytest.fixture(scope="module")
def alone(tiny_data, tmp_path_factory):
    log_dir = tmp_path_factory.mktemp("alone") / "run"
    output = train(
        small_table(), tiny_data, log_dir, *FLAGS, "--save_summary_steps", 4, "--json", "--verbosity", 0
    ).output
    assert json.loads(output) == summary(log_dir)  # and so TensorFlow has printed nothing
    return log_dir


@pytest.mark.parametrize(
    ("ranks", "launcher"), [(2, "gloo"), *(pytest.param(count, "mpirun", marks=pytest.mark.slow) for count in (3, 4))]
)
def test_weights_do_not_depend_on_the_rank_count(tiny_data, tmp_path, alone, ranks, launcher):
    train(small_table(), tiny_data, tmp_path / "run", *FLAGS, ranks=ranks, launcher=launcher)
    assert_same_weights(alone, tmp_path / "run")
    assert records(tmp_path / "run", "samples") == records(alone, "samples")
    assert summary(tmp_path / "run")["world_size"] == ranks
    assert summary(tmp_path / "run")["eval"] == pytest.approx(summary(alone)["eval"], abs=1e-4)


@pytest.mark.long
def test_eight_ranks_split_six_slices(tiny_data, tmp_path, alone):
    job = train(small_table(), tiny_data, tmp_path / "run", "--log_samples", ranks=8, launcher="horovodrun")
    assert "each batch of 5 split in 2" in job.output and "8 ranks are no faster than 6" in job.output
    assert records(tmp_path / "run", "samples") == records(alone, "samples")
    assert summary(tmp_path / "run")["eval"]["top1"] > 0.9


def test_what_a_run_leaves(alone):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = summary(alone)
    log = (alone / "hvd_train.txt").read_text()
    assert (result["status"], result["step"], result["eval"]["count"]) == ("done", 18, 101)
    assert result["eval"]["top1"] > 0.9
    assert result["weights_sha256"] == checkpoint(alone).weights_sha256()
    assert re.search(
        r"^Log @train: steps@5 epoch@1\.0 im/s@\d+\.\d\d loss@\d\.\d{3} total_loss@\d\.\d{3} lr@0\.06000 bs@5 sz@12 "
        r"top5@1\.0000 tm@\d+\.\d\d$",
        log,
        re.MULTILINE,
    )
    assert re.search(r"^Log @eval: count@    3 step@   18 top1@[\d.]+ top5@100\.00 loss@ +\d\.\d\d time@20", log, re.M)
    assert load_table(alone / "strategy.json").to_json() == checkpoint(alone).state.table
    events = EventAccumulator(str(alone)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [0, 4, 8, 12, 16, 17]
    assert events.Scalars("eval/top1")[-1].value == pytest.approx(result["eval"]["top1"])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_eval_scores_every_checkpoint_as_three_ranks_did(straight, ranks):
    job = jobs.Job(["eval", straight, "--checkpoint", "all", "--json"], ranks=ranks).finish()
    logged = {record["step"]: record for record in records(straight, "eval")}
    scored = json.loads(job.output)
    assert [it["step"] for it in scored] == [it.state.step for it in open_checkpoints(straight, "all")]
    for scores in scored:
        assert scores["count"] == 101
        assert scores == pytest.approx({key: logged[scores["step"]][key] for key in scores}, abs=1e-6)


@pytest.mark.slow
def test_an_overflow_on_one_rank_is_skipped_by_all(tiny_data, tmp_path):
    table = small_table(model="tests.user_models:with_hook", precision="fp16")
    flags = ["--save_checkpoints_steps", 3, "--max_steps", 4, "--keep_checkpoints", "all"]
    fault = {"do": "overflow", "at": "model", "rank": 1, "step": 3}
    train(table, tiny_data, tmp_path / "run", *flags, ranks=2, faults=[fault])
    before = checkpoint(tmp_path / "run", 3)
    after = checkpoint(tmp_path / "run", 4)
    assert summary(tmp_path / "run")["skipped_steps"] == 1
    # Measured batch-norm statistics are not training state: they come from the latest batches, which differ.
    state = [name for name in before.tensors if "counters" not in name and MOVING + name not in before.tensors]
    assert any(name.startswith(MOVING) for name in state)
    assert all(np.array_equal(before.tensors[name], after.tensors[name]) for name in state)


@pytest.mark.slow
def test_the_gpu_numerics_with_overlap_and_compression(tiny_data, tmp_path, alone):
    flags = [*FLAGS, "--precision", "fp16", "--xla", "--compression", "fp16"]
    table = small_table(model="tests.user_models:without_dropout")  # XLA draws other dropout masks
    train(table, tiny_data, tmp_path / "half", *flags, "--bucket_mb", 0.001, "--overlap", ranks=2)
    train(table, tiny_data, tmp_path / "full")
    assert_same_weights(tmp_path / "full", tmp_path / "half", tolerance=5e-3)


@pytest.mark.long
@pytest.mark.parametrize("xla", [False, True])
def test_buckets_leave_in_the_order_of_the_backward_pass_on_hosts_with_one_core(tiny_data, tmp_path, xla):
    phase = {"epoch": [0, 8], "lr": 0.01, "batch_size": 64, "image_size": 24}
    table = small_table(model="resnet8", ranks=2, phases=[phase], xla=xla, eval={"every_epochs": 0})
    env = {"HOROVOD_TIMELINE": str(timeline := tmp_path / "timeline.json")}
    flags = ["--bucket_mb", 0.03, "--num_intraop_threads", 1]
    train(table, tiny_data, tmp_path / "run", *flags, ranks=2, launcher="two hosts", env=env)
    events = json.loads(timeline.read_text())
    names = {event["pid"]: event["args"].get("name") for event in events if event.get("name") == "process_name"}
    reduced = [names[event["pid"]] for event in events if event.get("name") == "ALLREDUCE"]
    steps = np.reshape([int(name[-1]) for name in reduced if "bucket_" in name], (11, -1))[3:]  # after the warm-up's
    buckets = list(range(steps.shape[1]))
    assert len(buckets) >= 3 and all(sorted(step) == buckets for step in steps)
    # Neighbours that are ready within one of Horovod's cycles may swap.
    in_backward_order = np.mean([first > second for step in steps for first, second in itertools.combinations(step, 2)])
    assert in_backward_order > 0.65, steps


@pytest.mark.slow
def test_synchronised_batch_norm_equals_one_large_batch(tiny_data, tmp_path):
    table = small_table(model="tests.user_models:without_dropout", ranks=1, sync_batch_norm=True)
    job = train(table, tiny_data, tmp_path / "two", "--max_steps", 8, "--xla", ranks=2)  # micro-batches of 2 and 3
    train(table, tiny_data, tmp_path / "one", "--max_steps", 8)
    assert "XLA is off" in job.output
    assert_same_weights(tmp_path / "one", tmp_path / "two")


@pytest.mark.long
def test_the_default_tables_phases_train_on_real_photos_by_the_gpus_path(photos, tmp_path):
    """Each phase takes one step of two slices of two images, through worker processes and the host's cache."""
    folders = sorted((photos / "val").iterdir())
    for split, own in {"train": folders[:4], "val": folders[4:8]}.items():
        for label, folder in enumerate(own):
            shutil.copytree(folder, tmp_path / "source" / split / f"class{label}")
    prepare(tmp_path / "source", tmp_path / "data")
    table = load_table("imagenet-104min").to_json() | {"ranks": 2, "precision": "fp16", "xla": True}
    for number, phase in enumerate(table["phases"]):
        phase.update(epoch=[number, number + 1], batch_size=2, lr=[rate / 1000 for rate in phase["lr"]])
    table["eval"] |= {"batch_size": 2, "every_epochs": 2}
    job = train(table, tmp_path / "data", tmp_path / "run", "--input_workers", 1, "--cache_gb", 1, ranks=2)
    steps = records(tmp_path / "run", "train")
    result = summary(tmp_path / "run")
    assert "fp16 with XLA" in job.output and job.output.count("100% of the images kept in memory") == 5
    assert [step["image_size"][0] for step in steps] == [128, 128, 224, 224, 288]
    assert steps[0]["loss"] == pytest.approx(np.log(4), abs=0.2) and steps[-1]["loss"] < steps[0]["loss"]
    assert (result["eval"]["count"], result["skipped_steps"]) == (4, 0)


def test_several_ranks_never_train_without_horovod(tiny_data, tmp_path):
    (tmp_path / "horovod.py").write_text("raise ImportError('undefined symbol')")
    job = train(small_table(), tiny_data, tmp_path / "run", ranks=2, expect=2, cwd=tmp_path)
    assert "Run `hvdtrain setup`" in job.output
    assert not (tmp_path / "run").exists()


def test_a_gpu_that_tensorflow_cannot_use_is_an_error(tiny_data, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla V100 (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": "GPU-1"}
    assert "--device cpu" in train(small_table(), tiny_data, tmp_path / "run", expect=2, env=env).output
    train(small_table(), tiny_data, tmp_path / "run", "--device", "cpu", "--max_steps", 0, env=env)


@pytest.mark.long
def test_a_vit_with_every_regulariser_resumes_exactly_and_agrees_across_rank_counts(tiny_data, tmp_path, alone):
    shared = {"data_dir": "24", "batch_size": 6, "sampling": "balanced", "repeats": 3, "flip_vertical": True}
    shared |= {"three_augment": True, "color_jitter": 0.3, "mixup": 0.8, "cutmix": 1}
    phases = [
        {"epoch": [0, 0.5], "lr": [1e-3, 1e-2], "image_size": 12, "drop_path": 0.1, "random_erasing": 0.1},
        {"epoch": [0.5, 1], "lr": [1e-2, 1e-3], "image_size": 20, "drop_path": 0.3, "random_erasing": 0.5}
        | {"dropout": 0.2, "randaugment": "rand-m9-mstd0.5-inc1"},
    ]
    table = small_table(ranks=2, model="vit_ti16", model_options=TINY["vit_ti16"], every_phase=shared, phases=phases)
    table |= {"optimizer": "lamb", "adam_epsilon": 1e-4, "clip_norm": 1, "decayed": "kernels", "layer_decay": 0.75}
    table |= {"loss": "bce_sum", "target_threshold": 0.2, "label_smoothing": 0.1, "class_weights": {"class1": 2}}
    table |= {"teacher": str(alone), "teacher_temperature": 2, "ema": 0.9998, "drop_path_rule": "uniform"}
    table["eval"] |= {"sets": {"small": {"image_size": 8}}}
    straight, resumed, single = (tmp_path / name for name in ("straight", "resumed", "single"))
    flags = ["--bucket_mb", 0.004]
    train(table, tiny_data, straight, *flags, ranks=2)
    train(table, tiny_data, resumed, *flags, "--max_steps", 4, ranks=2)
    train(table, tiny_data, resumed, *flags, ranks=2)
    train(table, tiny_data, single)
    assert {record["image_size"][0] for record in records(straight, "train")} == {12, 20}
    assert summary(resumed)["weights_sha256"] == summary(straight)["weights_sha256"]
    assert summary(resumed)["eval"] == summary(straight)["eval"]
    assert_same_weights(straight, single, 1e-5)
