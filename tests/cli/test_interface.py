import json
import subprocess
import sys

import pytest

import hvdtrain
from hvdtrain.cli import COMMANDS
from hvdtrain.cli.commands.train import parse_options
from hvdtrain.datasets import demo_data
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.flags import options_from_keywords
from hvdtrain.runs.options import TrainOptions
from tests import jobs

NO_TENSORFLOW = "import sys; sys.modules['tensorflow'] = sys.modules['keras'] = None; from hvdtrain.cli import main\n"


def test_the_public_names_exist_and_are_in_the_manual():
    manual = (jobs.ROOT / "docs/python.md").read_text()
    for name in hvdtrain.__all__:
        assert getattr(hvdtrain, name) and f"`{name}`" in manual
    assert issubclass(hvdtrain.InputError, hvdtrain.HvdtrainError)


def test_keywords_mean_what_flags_do():
    keywords = {"target_top1": "75%", "time_limit": "90m", "profile_batches": (2, 5), "no_tensorboard": True}
    keywords |= {"keep_checkpoints": "all", "xla": "false", "data_dir": "~/data", "label_base": 1, "seed": None}
    words = "--target_top1 75% --time_limit 90m --profile_batches 2,5 --no-tensorboard --keep-checkpoints all"
    options = options_from_keywords(TrainOptions, keywords)
    assert options == parse_options(f"{words} --xla false --data_dir ~/data --label_base 1".split())
    assert (options.target_top1, options.time_limit, options.tensorboard, options.xla) == (0.75, 5400, False, False)


def test_plan_in_python_is_the_commands_json(cli):
    assert hvdtrain.plan("demo", np=3, lr_at=[0, 9]) == json.loads(
        cli("plan", "--strategy", "demo", "-np", 3, "--lr_at", "0,9", "--json")
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"sead": 1}, "Did you mean --seed?"), ({"np": 2.5}, "--np: expected a whole number"), ({"xla": 3}, "or false")],
)
def test_a_bad_keyword_is_named(keywords, message):
    with pytest.raises(hvdtrain.InputError, match=message):
        hvdtrain.plan("demo", **keywords)


def test_the_top_help_lists_commands_and_no_flag(cli):
    listed = [line.split()[0] for line in cli("--help").splitlines() if line.startswith("  ")]
    assert listed == list(COMMANDS)


def test_help_and_plan_need_no_tensorflow():
    script = f"""{NO_TENSORFLOW}
import contextlib
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
sys.exit(main(["plan"]))"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("usage: hvdtrain") == result.stdout.count("example:\n  hvdtrain") == len(COMMANDS)


@pytest.mark.ranks
def test_the_smoke_test_needs_nothing_and_names_its_folder(tmp_path):
    jobs.Job(["--strategy", "mlp-synthetic", "--num_epochs", 1], ranks=2, cwd=tmp_path).finish()
    (log_dir,) = tmp_path.glob("runs/mlp-synthetic-20*-np2")
    assert jobs.summary(log_dir)["eval"]["top1"] > 0.9


@pytest.mark.ranks
@pytest.mark.long
def test_the_demo_learns_on_two_ranks(tmp_path):
    if not demo_data.DEBIAN_COPY.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist, so as not to download it")
    jobs.Job(["demo", "--dir", tmp_path, "--", "--num_epochs", 0.2]).finish()
    (file,) = tmp_path.rglob("summary.json")
    result = jobs.summary(file.parent)
    assert (result["status"], result["world_size"], result["eval"]["count"]) == ("done", 2, 10_000)
    assert result["eval"]["top1"] > 0.6


def test_offline_the_demo_says_that_its_pictures_are_generated(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(demo_data, "DEBIAN_COPY", tmp_path / "absent")
    monkeypatch.setattr(demo_data, "ADDRESS", f"{tmp_path.as_uri()}/")
    name, source = demo_data.demo_source()
    assert name == "generated-pictures" and "GENERATED" in capsys.readouterr().err
    assert prepare(source, tmp_path / "data", [28]).splits == {"train": 10_000, "validation": 2_000}


def test_the_demos_download_is_checked(monkeypatch, tmp_path):
    if not demo_data.DEBIAN_COPY.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist to stand in for the download")
    monkeypatch.setattr(demo_data, "ADDRESS", f"{demo_data.DEBIAN_COPY.as_uri()}/")
    monkeypatch.setattr(demo_data, "DEBIAN_COPY", tmp_path / "absent")
    assert demo_data.demo_source()[0] == "fashion-mnist"
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(demo_data, "SHA256", dict.fromkeys(demo_data.SHA256, "0"))
    assert demo_data.demo_source()[0] == "generated-pictures"


def test_a_class_name_outside_the_locale_is_printed_escaped(tmp_path):
    jobs.write_pictures(tmp_path, {".": 8}, classes=2)
    (tmp_path / "class0").rename(tmp_path / "猫")
    job = jobs.Job(["inspect", tmp_path], env={"PYTHONIOENCODING": "ascii"}).finish()
    assert "\\u732b" in job.output
