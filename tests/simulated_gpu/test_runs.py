"""Real runs on the simulated GPU. It computes nothing, so these check what is compiled, copied and waited for."""

import shutil

import pytest

import hvdtrain
from hvdtrain.datasets.prepare.pipeline import prepare
from tests.jobs import Job, small_table, summary, train, write_pictures, write_table
from tests.models.tiny import TINY
from tests.simulated_gpu import build, horovod_build
from tests.simulated_gpu.probe import MAX_STEPS, STEPS, report_of
from tests.simulated_gpu.updates import OPTIMIZERS
from tests.training.test_fast_methods import TABLES

pytestmark = [pytest.mark.ranks, pytest.mark.slow]

QUICK = {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}
PROBE = "tests.simulated_gpu.probe"


def one_phase(batch_size=8, image_size=24, epochs=1, phase=None, **changes):
    phases = [{"epoch": [0, epochs], "lr": 0.01, "batch_size": batch_size, "image_size": image_size, **(phase or {})}]
    return small_table(ranks=1, phases=phases, eval={"enabled": False}) | changes


def vit(**changes):
    return one_phase(model="vit_ti16", model_options=TINY["vit_ti16"] | {"width": 128}, **changes)


def probe(table, data_dir, log_dir, *flags, card="h100", ranks=1, expect=0, **variables):
    machine = horovod_build.environment(card, ranks) if ranks > 1 else build.environment(card)
    env = machine | QUICK | {"HVDTRAIN_CACHE": str(log_dir.parent / "cache")} | variables
    return train(table, data_dir, log_dir, *flags, env=env, module=PROBE, ranks=ranks, expect=expect)


def test_a_v100_trains_beside_cuda_13_and_says_that_it_has_no_bf16(tiny_data, tmp_path):
    job = probe(small_table(precision="bf16"), tiny_data, tmp_path / "run", card="v100")
    assert summary(tmp_path / "run")["step"] == 18
    assert "V100" in job.output and "This GPU has no bf16" in job.output


@pytest.mark.parametrize(("card", "precision"), [("a100", "fp16"), ("h100", "bf16")])
def test_a_vit_trains_with_fused_attention(tiny_data, tmp_path, card, precision):
    job = probe(vit(precision=precision), tiny_data, tmp_path / "run", card=card)
    assert summary(tmp_path / "run")["step"] == 18
    assert "plain, slower form" not in job.output
    assert report_of(job)["total"]["attention_products"] > 0


@pytest.mark.parametrize("name", TABLES)
def test_the_methods_that_converge_sooner_run(tiny_data, tmp_path, name):
    table = TABLES[name] | ({"model_options": vit()["model_options"]} if name == "vit" else {})
    job = probe(table, tiny_data, tmp_path / "run")
    assert summary(tmp_path / "run")["step"] == 28
    assert "fp16 with XLA" in job.output and "slower form" not in job.output


def test_a_student_learns_features_and_embeds(tiny_data, tmp_path):
    teacher = tmp_path / "teacher"
    hvdtrain.train(one_phase(model="resnet8"), data_dir=tiny_data, log_dir=teacher, max_steps=1)
    table = one_phase(phase={"prefix": "train"}, task="distill_features", teacher=str(teacher), eval={})
    probe(table, tiny_data, tmp_path / "run")
    assert summary(tmp_path / "run")["eval"]["count"] == 101
    words = ["embed", tmp_path / "run", tiny_data, "--out", tmp_path / "a.npz"]
    assert "251 embeddings" in Job(words, env=build.environment("h100") | QUICK).finish().output


def test_attention_falls_back_if_cudnn_fails(tiny_data, tmp_path):
    job = probe(vit(), tiny_data, tmp_path / "run", "--max_steps", 2, SIMULATED_FAULT="attention")
    assert "attention runs in its plain, slower form" in job.output


@pytest.mark.parametrize("fault", ["", "pinning"])
def test_the_gpu_never_runs_dry_on_pinned_batches(tiny_data, tmp_path, fault):
    table = one_phase(32, 128, epochs=12, phase={"randaugment": {}, "random_erasing": 0.25})
    flags = ["--max_steps", MAX_STEPS, "--device_cache_gb", 0, "--display_every", 100]
    job = probe(table, tiny_data, tmp_path / "run", *flags, PROBE_STEP_SECONDS="0.3", SIMULATED_FAULT=fault)
    steps = report_of(job)["steps"]
    assert "augments its images on the host" not in job.output
    if fault:  # slower, and nothing else
        assert steps["large_pageable_copies"] >= STEPS - 2
    else:
        assert steps["large_pinned_copies"] >= STEPS - 2
        assert steps.get("large_pageable_copies", 0) == 0
        assert steps.get("ran_dry", 0) <= 2


def test_two_ranks_overlap_nccl_with_the_backward_pass(tiny_data, tmp_path):
    table = one_phase(4, epochs=3, ranks=2, model="resnet8")
    flags = ["--max_steps", MAX_STEPS, "--overlap", "--bucket_mb", 0.05, "--device_cache_gb", 0]
    report = report_of(probe(table, tiny_data, tmp_path / "run", *flags, "--display_every", 100, ranks=2))
    steps = report["steps"]
    assert steps["allreduces"] >= 4 * STEPS
    assert steps["allreduces_with_own_stage"] == steps["allreduces"] - STEPS  # all but the tallies
    assert steps.get("blocking_copies", 0) == 0
    assert "contexts_on_gpu_1" not in report["total"]  # which would take memory from the other rank


def test_a_shrink_and_a_join_go_through_nccl(tiny_data, tmp_path):
    table = write_table(tmp_path, one_phase(epochs=10_000, ranks=2, model="resnet8") | {"eval": {"batch_size": 16}})
    flags = ["--strategy", table, "--data_dir", tiny_data, "--log_dir", tmp_path / "run", "--display_every", 10]
    env = horovod_build.environment("h100", 2) | QUICK | {"HVDTRAIN_CACHE": str(tmp_path / "cache")}
    job = Job(["launch", "-np", 2, "--min_np", 1, "--restarts", 0, "--", *flags], env=env)
    job.wait_for("steps@20 ")
    next(it for it in job.processes() if it.environ().get("HOROVOD_RANK") == "0").kill()
    job.wait_for(lambda: "Log @train" in job.output.partition("Going on")[2].partition("on 2 rank(s).")[2])
    job.process.terminate()
    job.finish(75)
    assert "on 1 rank(s)." in job.output and "has no NCCL" not in job.output
    assert (summary(tmp_path / "run")["world_size"], summary(tmp_path / "run")["goodput"]["interruptions"]) == (2, 1)


def test_an_nccl_error_ends_the_job(tiny_data, tmp_path):
    job = probe(small_table(), tiny_data, tmp_path / "run", ranks=2, expect=None, SIMULATED_FAULT="nccl")
    assert "NCCL async error" in job.output


def test_every_update_is_the_same_program_whatever_the_timer_says(tmp_path):
    def programs(seed):
        dump = f"--xla_dump_to={tmp_path / seed} --xla_dump_hlo_module_re=.*hvdtrain_update.*"
        env = build.environment() | {"SIMULATED_TIMER_SEED": seed, "XLA_FLAGS": dump}
        Job(
            [], env=env | {"HVDTRAIN_CACHE": str(tmp_path / f"cache{seed}")}, module="tests.simulated_gpu.updates"
        ).finish()
        return [file.read_text() for file in sorted((tmp_path / seed).glob("*after_optimizations.txt"))]

    first = programs("1")
    assert len(first) == len(OPTIMIZERS)
    assert first == programs("2")


def test_a_restart_compiles_nothing(tiny_data, tmp_path):
    table = small_table(every_phase={"data_dir": "24", "randaugment": {}})
    env = {"XLA_FLAGS": f"--xla_dump_to={tmp_path / 'dump'} --xla_dump_hlo_module_re=.*hvdtrain_.*"}

    def compiled_by(*flags):
        job = probe(table, tiny_data, tmp_path / "run", *flags, **env)
        programs = [file.name for file in (tmp_path / "dump").glob("*after_optimizations.txt")]
        shutil.rmtree(tmp_path / "dump", ignore_errors=True)
        return programs, report_of(job)["total"].get("timings", 0)

    programs, timings = compiled_by("--max_steps", 3)
    assert len(programs) >= 4 and timings > 0
    assert compiled_by() == ([], 0)


def test_a_memory_limit_splits_the_batch(tmp_path):
    prepare(write_pictures(tmp_path / "source", {"train": 64, "val": 4}), tmp_path / "data", [24])
    table = one_phase(64, 192, model="resnet8")
    job = probe(table, tmp_path / "data", tmp_path / "run", "--gpu_memory_limit", 600, "--device_cache_gb", 0)
    assert "splitting each batch of 64 in 2" in job.output
    assert summary(tmp_path / "run")["step"] == 1
