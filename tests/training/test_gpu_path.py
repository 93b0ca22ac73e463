"""What is there for GPUs, as far as a CPU can show it."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

import hvdtrain
from hvdtrain.cluster.compile_cache import use_compile_cache
from hvdtrain.engine.step import Step
from hvdtrain.runs.options import DeviceOptions
from hvdtrain.training.warm_up import warm_up
from tests import jobs
from tests.jobs import small_table, summary, train
from tests.replicas import replica_for, run_steps

PLAIN = "tests.user_models:without_dropout"
SHARE_THE_CACHE = """
import os, sys
from pathlib import Path
from hvdtrain.cluster.connect import connect
cluster = connect()
from hvdtrain.runs.job import open_job
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.loading import load_table
from hvdtrain.training.input_resources import allot_resources
job = open_job(load_table(sys.argv[1]), Path(sys.argv[2]))
resources = allot_resources(job, cluster, TrainOptions(cache_gb=1 if cluster.rank == 0 else 1e-4), 0)
found = cluster.allgather((os.fstat(resources.host_caches[0].file.descriptor).st_ino, resources.host_slots[0].bytes))
sys.exit(found[0] != found[1])
"""


@pytest.mark.parametrize(("xla", "overlap"), [(False, False), (False, True), (True, False), (True, True)])
def test_the_graph_of_many_ranks_computes_what_one_rank_does(tiny_data, xla, overlap):
    """On the first rank's share."""
    phases = [{"epoch": [0, 1], "lr": 0.1, "batch_size": 5, "image_size": 12}]
    table = small_table(model=PLAIN, ranks=4, phases=phases, xla=xla)
    many = replica_for(table, tiny_data, as_ranks=2, bucket_mb=0.0001, overlap=overlap)
    one = replica_for(table | {"xla": False}, tiny_data)
    one = replace(one, cluster=many.cluster)
    assert len(many.learner.network.segments) > 1 and len(many.micro_batches(many.job.plan.phases[0])) == 2
    np.testing.assert_allclose(run_steps(many, range(3)), run_steps(one, range(3)), atol=1e-5)


def test_what_a_step_runs_outside_xla_has_kernels_that_stay_on_a_gpu(tiny_data):
    """The wheel lists its GPU kernels without a GPU. A missing one would move its operation to the host in silence."""
    replica = replica_for(small_table(compression="fp16"), tiny_data, as_ranks=2, bucket_mb=0.002)
    run_steps(replica, range(1))
    functions = replica.step._split, replica.step._add, replica.allreduce._graph
    graphs = [concrete.graph for function in functions for concrete in function._list_all_concrete_functions()]
    operations = [it for graph in graphs for it in graph.get_operations() if "CPU" not in it.device]
    used = {(it.type, it.get_attr("T")) for it in operations if "T" in it.node_def.attr}
    assert {("StridedSlice", tf.uint8), ("AddV2", tf.float32)} < used
    for name, dtype in used:
        assert any(
            kernel.device_type != "CPU"
            and not kernel.device_type.startswith("XLA")
            and not {"input", "value", "x"} & set(kernel.host_memory_arg)
            and any(dtype.as_datatype_enum in it.allowed_values.list.type for it in kernel.constraint if it.name == "T")
            for kernel in get_registered_kernels_for_op(name).kernel
        ), (name, dtype)


def test_the_warm_up_changes_no_state(tiny_data):
    table = small_table(optimizer="adamw", ema=0.5, compression="fp16", loss_scale="dynamic")
    replica = replica_for(table, tiny_data, as_ranks=2, overlap=True)
    run_steps(replica, range(2))
    before = replica.learner.state.copy_to_host()
    warm_up(replica, 2, print)
    np.testing.assert_equal(replica.learner.state.copy_to_host(), before)


def test_short_of_memory_the_batch_is_split_last(tiny_data, monkeypatch):
    def limited(self, batch, share, call=Step.local_sums):
        if max(share.micro_batch_sizes) > 3:
            raise tf.errors.NotFoundError(None, None, "All configs failed during profiling: RESOURCE_EXHAUSTED")
        return call(self, batch, share)

    monkeypatch.setattr(Step, "local_sums", limited)
    table = small_table(model=PLAIN, xla=True, phases=small_table()["phases"][:1])
    replica = replica_for(table, tiny_data, as_ranks=6, overlap=True, device_cache_gb=1)
    said = []
    replica = warm_up(replica, 0, said.append)
    remedies = ["no longer kept on the device", "no longer overlaps", "splitting each batch of 5 in 2"]
    assert all(remedy in line for remedy, line in zip(remedies, said, strict=True))
    assert np.isfinite(run_steps(replica, range(1))).all()


@pytest.mark.long
@pytest.mark.ranks
def test_a_restart_compiles_nothing_and_a_damaged_cache_heals(tiny_data, tmp_path):
    cache = tmp_path / 'a "compiled" cache'
    table = small_table(xla=True)
    flags = ["--compile_cache", cache, "--overlap", "--bucket_mb", 0.001]
    train(table, tiny_data, tmp_path / "run", *flags, "--max_steps", 11, ranks=2)
    programs = {file: file.stat().st_mtime_ns for file in cache.glob("*/programs/*")}
    assert len(programs) > 10
    train(table, tiny_data, tmp_path / "run", *flags, "--max_steps", 12, ranks=2)
    assert {file: file.stat().st_mtime_ns for file in cache.glob("*/programs/*")} == programs

    for file in programs:
        os.truncate(file, 0)
    assert "has been emptied" in train(table, tiny_data, tmp_path / "run", *flags, ranks=2, expect=1).output
    assert not any(file.exists() for file in programs)


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert use_compile_cache(DeviceOptions(compile_cache=str(tmp_path / "file"))) is None
    assert "choose another --compile_cache" in capsys.readouterr().err


@pytest.mark.ranks
def test_bench_runs_one_of_many_ranks_with_real_collectives(cli, tiny_data, tmp_path):
    table = jobs.write_table(tmp_path, small_table())
    file = tmp_path / "speeds.json"
    words = ["bench", "--strategy", table, "--data_dir", tiny_data, "--seconds", 0.05, "--as_ranks", 6, "--out", file]
    job = jobs.Job([*words, "--bucket_mb", 0.002], env={"HOROVOD_TIMELINE": str(tmp_path / "timeline")}).finish()
    assert "on one of 6 ranks" in job.output and "bucket_1" in (tmp_path / "timeline").read_text()
    phase = json.loads(file.read_text())["phases"][0]
    assert phase["images_per_second"] == pytest.approx(5 / phase["together"])
    assert "measured with --as_ranks" in cli("plan", "--strategy", table, "--bench", file, expect=2)


@pytest.mark.ranks
def test_ranks_on_one_gpu_are_refused_at_once(tiny_data, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: V100 (UUID: GPU-a)\nGPU 1: V100 (UUID: GPU-b)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": "1"}
    output = train(small_table(), tiny_data, tmp_path / "run", ranks=2, expect=2, env=env).output
    assert "would all use one GPU, GPU-b" in output and "--share_gpu" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.ranks
def test_a_hosts_ranks_share_one_cache_under_the_first_ones_budget(tiny_data, tmp_path):
    script = [sys.executable, "-c", SHARE_THE_CACHE, jobs.write_table(tmp_path, small_table()), tiny_data]
    result = subprocess.run([*jobs.launcher_words("mpirun", 2), *script], capture_output=True, timeout=jobs.TIMEOUT)
    assert result.returncode == 0, result.stderr


def test_a_run_resumes_exactly_whatever_is_kept_at_each_start(tiny_data, tmp_path):
    table = jobs.write_table(tmp_path, small_table())
    hvdtrain.train(table, data_dir=tiny_data, log_dir=tmp_path / "straight", cache_gb=0)
    starts = {4: {"cache_gb": 1, "input_workers": 1}, 8: {"cache_gb": 0}, 12: {"device_cache_gb": 1}, 18: {}}
    for steps, options in starts.items():
        hvdtrain.train(table, data_dir=tiny_data, log_dir=tmp_path / "run", max_steps=steps, **options)
    for field in ("weights_sha256", "eval"):
        assert summary(tmp_path / "run")[field] == summary(tmp_path / "straight")[field]
