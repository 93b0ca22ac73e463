"""The `long` test compares the tables with what timm itself makes of the same arguments."""

import json
import math
import subprocess
from pathlib import Path

import pytest

from hvdtrain.engine.network import WeightGroups
from hvdtrain.models.hub.names import our_name
from hvdtrain.models.hub.reading import FAMILIES
from hvdtrain.models.registry import ARCHITECTURES, RESNETS, build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import named_variables
from hvdtrain.strategy.loading import load_table
from hvdtrain.strategy.plan import Plan

STEPS = 4  # in an epoch
MIXING = {"aa": "rand-m7-mstd0.5-inc1", "mixup": 0.1, "cutmix": 1.0, "amp": True}
RECIPES = {
    "lamb": {"opt": "lamb", "lr": 5e-3, "min_lr": 1e-6, "cooldown_epochs": 10, "bce_loss": True, **MIXING},
    "prefix": {"model": "deit3_small_patch16_224", "opt": "adamw", "warmup_prefix": True, "layer_decay": 0.7},
    "updates": {"model": "convnext_tiny", "sched_on_updates": True, "grad_accum_steps": 2, "mixup_off_epoch": 3},
    "step": {"model": "mobilenetv2_100", "sched": "step", "decay_epochs": 2.4, "decay_rate": 0.97, "epochs": 450},
    "multistep": {"model": "vit_tiny_patch16_224", "sched": "multistep", "decay_milestones": [3, 30, 60, 400]},
    "poly": {"model": "resnet18", "sched": "poly", "decay_rate": 2, "epochs": 20, "warmup_epochs": 0, "img_size": 160},
}


def imported(cli, tmp_path, arguments, expect=0):
    # timm's PyYAML reads 1e-06 as text.
    texts = {name: f"{it:.6e}" if isinstance(it, float) else json.dumps(it) for name, it in arguments.items()}
    (tmp_path / "args.yaml").write_text("".join(f"{name}: {it}\n" for name, it in texts.items()))
    output = cli("import-args", tmp_path / "args.yaml", "--np", 8, "--out", tmp_path / "table.yaml", expect=expect)
    return output if expect else load_table(tmp_path / "table.yaml")


def rates(table):
    plan = Plan(table, STEPS * table.ranks * table.phases[0].batch_size)
    return [plan.at(step).lr for step in range(plan.total_steps)]


def test_the_defaults_that_a_port_by_hand_misses(cli, tmp_path):
    table = imported(cli, tmp_path, RECIPES["lamb"] | {"workers": 8, "kd_temperature": 4, "aug_splits": 0})
    phase = table.phases[0]
    assert (table.decayed, table.clip_norm, table.adam_epsilon, table.label_smoothing) == ("kernels", 1, 1e-6, 0.1)
    assert (table.mean, table.loss, phase.color_jitter) == ((123.675, 116.28, 103.53), "bce", 0)
    assert (table.eval.crop, table.eval.crop_fraction, table.eval.interpolation) == ("snapped", 224 / 235, "bicubic")
    by_step = rates(table)
    assert len(by_step) == 310 * STEPS and by_step[:STEPS] == [1e-5] * STEPS and by_step[-1] == 1e-6
    # The cosine runs from epoch 0, under the warm-up.
    assert by_step[5 * STEPS + 1] == pytest.approx(1e-6 + (5e-3 - 1e-6) * (1 + math.cos(math.pi * 5 / 300)) / 2)


def test_a_vit_gets_its_own_normalisation_and_a_scaled_rate(cli, tmp_path):
    table = imported(cli, tmp_path, {"model": "vit_small_patch16_224", "opt": "adamw", "grad_accum_steps": 4})
    assert (table.model, table.ranks, table.mean, table.phases[0].color_jitter) == ("vit_s16", 32, (127.5,) * 3, 0.4)
    assert table.phases[1].lr[0] == pytest.approx(0.1 * 4)


def test_every_argument_that_cannot_be_followed_is_named_with_its_line(cli, tmp_path):
    bad = {"opt": "rmsproptf", "aa": "rand-m9", "jsd_loss": True, "lr_cycle_limit": 2, "wieght_decay": 1, "hflip": 0.3}
    error = imported(cli, tmp_path, bad, expect=2)
    for line, name in enumerate(bad, 1):
        assert f"args.yaml:{line}: {name} is " in error
    assert not (tmp_path / "table.yaml").exists()
    assert "args.yaml:1: model is 'resnet50d'" in imported(cli, tmp_path, {"model": "resnet50d"}, expect=2)


def test_another_table_is_not_replaced(cli, tmp_path):
    imported(cli, tmp_path, {"lr": 1})
    assert "would be replaced" in imported(cli, tmp_path, {"lr": 2}, expect=2)


@pytest.mark.long
@pytest.mark.parametrize("name", RECIPES)
def test_rates_decay_and_preprocessing_are_timms(cli, torch_python, tmp_path, name):
    compare_with_timm(imported(cli, tmp_path, RECIPES[name]), torch_python, tmp_path / "args.yaml")


def compare_with_timm(table, torch_python, arguments):
    script = Path(__file__).with_name("timm_reference.py")
    theirs = json.loads(subprocess.check_output([torch_python, script, arguments, "8", str(STEPS)], timeout=600))
    assert rates(table) == pytest.approx(theirs["rates"], rel=1e-9)
    assert table.mean == pytest.approx([255 * it for it in theirs["data"]["mean"]])
    side = table.eval.image_size[0]
    assert side / table.eval.crop_fraction == pytest.approx(side // theirs["data"]["crop_pct"])

    model = build_model(ModelSpec(table.model, ("a", "b"), options=table.model_options))
    groups = WeightGroups.of(model, table.decayed, table.layer_decay)
    family = next(it for it in FAMILIES if isinstance((RESNETS | ARCHITECTURES)[table.model], it.ours))
    ours = {
        name: [0 if name in groups.undecayed else table.weight_decay, pytest.approx(groups.rate_factors.get(name, 1))]
        for name, variable in named_variables(model).items()
        if variable.trainable
    }
    assert {our_name(name, [family.names["timm"]]): it for name, it in theirs["tensors"].items()} == ours
