"""The optimizer and the losses on the same numbers as timm's and PyTorch's."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.engine.network import WeightGroups
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from tests.engine.test_update import RATES, TINY_VIT, Bench
from tests.jobs import TIMEOUT
from tests.tasks.test_classification import LABELS, LOGITS, SEVERAL, TEACHERS, WEIGHTS, loss_of

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def lamb():
    return Bench(optimizer="lamb", decayed="kernels", adam_epsilon=1e-6, clip_norm=1)


@pytest.fixture(scope="module")
def muon():
    spec = ModelSpec("resnet8", ("a", "b", "c", "d", "e"))  # it has tall, wide and equal kernels
    return Bench(spec, optimizer="muon", decayed="kernels")


@pytest.fixture(scope="module")
def theirs(lamb, muon, torch_python, tmp_path_factory):
    given, results = (tmp_path_factory.mktemp("timm") / name for name in ("given.npz", "results.npz"))
    numbers = {"logits": LOGITS, "teachers": TEACHERS, "labels": LABELS, "several": SEVERAL, "weights": WEIGHTS}
    numbers |= {f"start/{name}": lamb.start[name] for name in lamb.gradients[0]}
    numbers |= {f"{step}/{name}": it for step, each in enumerate(lamb.gradients) for name, it in each.items()}
    numbers |= {f"muon/{name}": [muon.start[name], *(it[name] for it in muon.gradients)] for name in muon.gradients[0]}
    np.savez(given, rates=RATES, **numbers)
    script = Path(__file__).with_name("timm_reference.py")
    subprocess.run([torch_python, script, given, results], check=True, timeout=TIMEOUT)
    return np.load(results)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("bce", {"loss": "bce", "label_smoothing": 0.1}),
        ("bce_mixed", {"loss": "bce", "label_smoothing": 0.1, "mixup_lambda": 0.3}),
        (
            "bce_sum_threshold",
            {"loss": "bce_sum", "label_smoothing": 0.1, "mixup_lambda": 0.3, "target_threshold": 0.3},
        ),
        ("class_weights", {"mixup_lambda": 0.3, "weights": WEIGHTS}),
        ("multi_label", {"loss": "bce", "labels": SEVERAL, "weights": WEIGHTS}),
        ("distillation", {"teachers": TEACHERS, "teacher": "any", "teacher_weight": 1, "teacher_temperature": 3}),
    ],
)
def test_a_loss(theirs, name, keys):
    assert np.mean(loss_of(**keys)) == pytest.approx(theirs[name], rel=1e-5)


def test_lamb(theirs, lamb):
    for gradients, rate in zip(lamb.gradients, RATES, strict=True):
        ours = lamb.step(gradients, rate)
    for name in lamb.gradients[0]:
        np.testing.assert_allclose(ours[f"model/{name}"], theirs[f"lamb/{name}"], atol=2e-5, err_msg=name)


def test_muon(theirs, muon):
    for gradients, rate in zip(muon.gradients, RATES, strict=True):
        ours = muon.step(gradients, rate)
    for name in muon.gradients[0]:
        np.testing.assert_allclose(ours[f"model/{name}"], theirs[f"muon/{name}"], atol=2e-5, err_msg=name)


def test_each_weights_rate_and_decay(theirs):
    groups = WeightGroups.of(build_model(TINY_VIT), "kernels", layer_decay=0.75)
    names = {
        "stem_class_token/kernel": "cls_token",
        "stem_position_embedding/kernel": "pos_embed",
        "stem_conv/kernel": "patch_embed.proj.weight",
        "block1_qkv/kernel": "blocks.0.attn.qkv.weight",
        "block2_mlp1/bias": "blocks.1.mlp.fc1.bias",
        "block2_mlp_layer_scale/kernel": "blocks.1.ls2.gamma",
        "final_norm/gamma": "norm.weight",
        "head/kernel": "head.weight",
    }
    for own, other in names.items():
        ours = [groups.rate_factors[own], 0 if own in groups.undecayed else 0.05]
        np.testing.assert_allclose(ours, theirs[f"group/{other}"], 1e-6, err_msg=own)
