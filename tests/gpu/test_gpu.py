"""`pytest -m gpu`. With HVDTRAIN_TEST_DEVICE=cpu, all but the memory limit run on the CPU, which checks the tests."""

import os

import numpy as np
import pytest

from hvdtrain.install.gpus import nvidia_gpu_count
from tests import jobs
from tests.conftest import VISIBLE_GPUS
from tests.jobs import checkpoint, records, small_table, summary
from tests.models.tiny import TINY

pytestmark = pytest.mark.gpu

DEVICE = os.environ.get("HVDTRAIN_TEST_DEVICE", "gpu")


@pytest.fixture(autouse=True)
def _gpus_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if VISIBLE_GPUS is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS)
    if DEVICE == "gpu" and not nvidia_gpu_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def train(tiny_data, tmp_path):
    def run(name, table, *flags, **how):
        job = jobs.train(table, tiny_data, tmp_path / name, "--device", DEVICE, "--xla", *flags, **how)
        assert "plain, slower form" not in job.output and "augments its images on the host" not in job.output
        return tmp_path / name, job.output

    return run


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_learns(train, precision):
    run, output = train("run", small_table(precision=precision))
    assert f"{precision} with XLA" in output
    assert summary(run)["eval"]["top1"] > 0.9 and summary(run)["skipped_steps"] == 0


def test_a_deterministic_run_resumes_to_the_same_hash_wherever_its_images_are_kept(train):
    table = small_table(model="tests.user_models:only_deterministic", precision="fp16")
    flags = ["--deterministic", "--device_cache_gb"]
    straight, output = train("straight", table, *flags, 1)
    assert "kept on the device" in output
    train("resumed", table, *flags, 0, "--max_steps", 7)
    resumed, _ = train("resumed", table, *flags, 1)
    assert summary(resumed)["weights_sha256"] == summary(straight)["weights_sha256"]


@pytest.mark.skipif(DEVICE != "gpu", reason="only a GPU's memory can be limited")
def test_a_memory_limit_splits_the_batch(train):
    # Each of the three layers gives 400 MB or more in fp16, and the backward pass needs them all.
    phases = [{"epoch": [0, 2], "lr": 0.01, "batch_size": 128, "image_size": 320}]
    table = small_table(ranks=1, phases=phases, model_options={"width": 64}, eval={"batch_size": 4})
    run, output = train("run", table, "--gpu_memory_limit", 2500)
    assert "Phase 1 runs out of memory: splitting" in output
    assert checkpoint(run).state.splits[0] > 1 and summary(run)["status"] == "done"


def test_two_ranks_agree_with_one_over_nccl(train):
    table = small_table(model="tests.user_models:without_dropout", precision="fp32")
    env = {"NCCL_DEBUG": "INFO", "NVIDIA_TF32_OVERRIDE": "0"}
    alone, _ = train("alone", table, env=env)
    flags = ["--bucket_mb", 0.001, *(["--share_gpu"] if nvidia_gpu_count() < 2 else [])]
    for overlap in ("false", "true"):
        pair, output = train(overlap, table, *flags, "--overlap", overlap, ranks=2, env=env)
        assert DEVICE == "cpu" or ("Init COMPLETE" in output and "\nNCCL: " in output)
        assert len(records(pair, "train")) == 18  # and every checkpoint has compared the two ranks' weights
        for name, tensor in checkpoint(alone).group("model").items():
            np.testing.assert_allclose(checkpoint(pair).group("model")[name], tensor, atol=2e-3, err_msg=name)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
def test_fused_attention_gives_the_gradients_of_the_plain_one(train, precision, tolerance):
    """After one step from rest, the momentum is the gradient. --deterministic does without the fused kernel."""
    phases = [{"epoch": [0, 1], "lr": 0.01, "batch_size": 8, "image_size": 24}]
    options = TINY["vit_ti16"] | {"width": 128}
    table = small_table(ranks=1, model="vit_ti16", model_options=options, phases=phases, precision=precision)
    fused, plain = (
        checkpoint(train(name, table, "--max_steps", 1, *flags)[0]).group("momentum")
        for name, flags in (("fused", []), ("plain", ["--deterministic"]))
    )
    for name, gradient in plain.items():
        assert np.linalg.norm(fused[name] - gradient) < tolerance * np.linalg.norm(gradient), name
