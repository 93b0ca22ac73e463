"""Where a model is wrong, from `eval` and in a run's folder."""

import io
import json

import pytest
from PIL import Image

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.runs.details import read_details
from tests import jobs
from tests.metrics.test_single_label import rows_of


def test_eval_names_the_images_that_were_filed_under_the_wrong_class(cli, trained, tmp_path):
    source = jobs.write_pictures(tmp_path / "source", {"val": 40}, seed=1)
    for number in (0, 4):
        (source / f"val/class0/{number}.png").rename(source / f"val/class2/{number}.png")
    prepare(source, tmp_path / "data", [24])
    words = ["eval", trained, "--data_dir", tmp_path / "data", "--details", tmp_path / "details"]
    scores = json.loads(cli(*words, "--json"))
    assert (scores["top1"], scores["balanced_top1"]) == pytest.approx((38 / 40, (3 + 10 / 12) / 4))
    mistakes = {(it["source"], it["actual"], it["predicted"]) for it in rows_of(tmp_path / "details/mistakes.csv")}
    assert mistakes == {(f"val/class2/{number}.png", "class2", "class0") for number in (0, 4)}
    details = read_details(tmp_path / "details")
    assert (details.scores, details.classes[0].precision) == (scores, 0.8)
    red, green, _ = Image.open(io.BytesIO(details.worst_mistakes[0].thumbnail)).resize((1, 1)).getpixel((0, 0))
    assert red > 2 * green
    assert "for one checkpoint" in cli(*words, "--checkpoint", "all", expect=2)


def test_a_run_keeps_the_details_of_its_final_evaluation(trained):
    details = read_details(trained / "details")
    summary = jobs.summary(trained)
    assert (details.step, details.scores, summary["only_answer"]) == (18, summary["eval"], None)
    assert sum(it.images for it in details.confusions) == 101


def test_a_run_that_only_learned_the_majority_class_says_so_though_validation_is_balanced(capsys, tmp_path):
    source = tmp_path / "source"
    jobs.write_pictures(source, {"train": 32, "val": 2}, classes=1)
    for split in ("train", "val"):  # a rare class that looks the same
        (source / split / "rare").mkdir()
        (source / split / "class0/0.png").rename(source / split / "rare/0.png")
    prepare(source, tmp_path / "data", [24])
    phase = {"epoch": [0, 2], "lr": 0.2, "batch_size": 8, "image_size": 8}
    table = jobs.write_table(tmp_path, jobs.small_table(ranks=1, phases=[phase]))
    summary = hvdtrain.train(table, data_dir=tmp_path / "data", log_dir=tmp_path / "run")
    assert summary["only_answer"] == {"name": "class0", "share": 1, "is_majority": True}
    last_line = (tmp_path / "run/hvd_train.txt").read_text().splitlines()[-1]
    assert "top-1 50.00%" in last_line and "only learned the majority class" in last_line
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run")]) == 0
    assert "only learned the majority class" in capsys.readouterr().err
