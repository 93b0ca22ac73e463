import json
import random

import pytest

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.errors import InputError
from hvdtrain.strategy.loading import load_table, shipped_tables
from hvdtrain.strategy.overrides import Overrides, override, table_of

TABLE = """\
ema: 0.9
every_phase: {batch_size: 8, image_size: 32, randaugment: {layers: 3}}
phases:
  - {epoch: [0, 1], lr: [0, 0.4], mixup: 0.1}
  - {epoch: [1, 4], lr: [0.4, 0.1]}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "table.yaml").write_text(TABLE)
    return str(tmp_path / "table.yaml")


@pytest.mark.parametrize(
    ("assignments", "old", "new"),
    [
        (["ema=0.99"], "ema: 0.9", "ema: 0.99"),
        (["EMA = none"], "ema: 0.9", ""),
        (["ema=0.5", "ema=0.6"], "ema: 0.9", "ema: 0.6"),
        (["weight-decay=1e-4"], "ema:", "weight_decay: 0.0001\nema:"),
        (["phases.0.lr=0.1"], "[0, 0.4]", "0.1"),
        (["phases.-1.lr.1=0"], "[0.4, 0.1]", "[0.4, 0]"),
        (["phases.0.epoch=[0,2]", "phases.1.epoch.0=2"], "1], lr: [0, 0.4], mixup: 0.1}\n  - {epoch: [1",
         "2], lr: [0, 0.4], mixup: 0.1}\n  - {epoch: [2"),
        (["every_phase.mixup=0.2"], "mixup: 0.1}\n  - {", "mixup: 0.2}\n  - {mixup: 0.2, "),
        (["every_phase.image_size=224"], "32", "224"),  # the folder and the evaluation follow
        (["every_phase.data_dir=0160"], "batch_size", "data_dir: '0160', batch_size"),
        (["phases.0.randaugment.magnitude=5"], "mixup", "randaugment: {layers: 3, magnitude: 5}, mixup"),
        (["eval.crop=center"], "ema:", "eval: {crop: center}\nema:"),
        (["model_options.Width=[1, 2]"], "ema:", "model_options: {Width: [1, 2]}\nema:"),
        (["class_weights={Red Fox: 2}"], "ema:", "class_weights: {Red Fox: 2}\nema:"),
        (["pretrained=runs/lr=0.1 #2"], "ema:", "pretrained: 'runs/lr=0.1 #2'\nema:"),
        (["model=my.models:small"], "ema:", "model: my.models:small\nema:"),
    ],
)  # fmt: skip
def test_set_is_as_if_the_file_had_been_edited(file, tmp_path, assignments, old, new):
    (tmp_path / "edited.yaml").write_text(TABLE.replace(old, new))
    assert table_of(Overrides(file, set=assignments)).to_json() == load_table(tmp_path / "edited.yaml").to_json()


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("emma=0.9", "unknown key 'emma'. Did you mean"),
        ("mixup=0.2", "It belongs in a phase"),
        ("every_phase.mixp=1", "unknown key 'mixp'"),
        ("evl.crop=center", "unknown key 'evl'"),
        ("ema=2", "less than 1"),
        ("ema", "expected KEY=VALUE"),
        ("ema=", "expected KEY=VALUE"),
        ("ema.x=1", "has no part 'x'"),
        ("phases.2.lr=1", "0 to 1, or -1"),
        ("phases.lr=1", "0 to 1, or -1"),
        ("phases.0.lr=[1,", "is not a number"),
        ("phases.0.lr=1e39", "infinite in fp32"),
        ("phases.1.epoch=[2,4]", "leaves a gap"),
        ("every_phase={mixup: 1}", "one key at a time"),
    ],
)
def test_a_refusal_names_the_assignment(file, assignment, cause):
    with pytest.raises(InputError) as refusal:
        table_of(Overrides(file, set=["seed=1", assignment]))
    assert str(refusal.value).startswith(f"--set {assignment}: ")
    assert cause in str(refusal.value)


def test_a_flag_and_set_cannot_both_give_a_key(file):
    with pytest.raises(InputError, match="--seed and --set seed=2 both give seed"):
        table_of(Overrides(file, set=["seed=2"], seed=1))


@pytest.mark.parametrize("name", shipped_tables())
def test_lr_keeps_the_shape_of_any_schedule(name):
    highest = 10 ** random.Random(name).uniform(-5, 1)
    was, now = ([it for phase in table_of(Overrides(name, lr=lr)).phases for it in phase.lr] for lr in (None, highest))
    assert max(now) == highest
    assert [it / highest for it in now] == pytest.approx([it / max(was) for it in was])


def test_the_command_line_and_python_agree(file, capsys):
    words = ["--set", "phases.0.lr=0.8", "--set=every_phase.batch_size=4", "--lr", "0.2", "--train_images", "100"]
    assert main(["plan", "--strategy", file, *words, "--json"]) == 0
    plan = hvdtrain.plan(file, set={"phases.0.lr": 0.8, "every_phase.batch_size": 4}, lr=0.2, train_images=100)
    assert json.loads(capsys.readouterr().out) == plan
    assert (plan["total_steps"], [phase["lr"] for phase in plan["phases"]]) == (100, [[0.2, 0.2], [0.1, 0.025]])


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ({"model": "resnet8"}, {}),
        ({"model": "fastnet"}, {"widths": [32, 64]}),
    ],
)
def test_a_model_of_another_family_drops_the_files_model_options(flags, options):
    assert override(load_table("demo"), Overrides(**flags)).model_options == options
