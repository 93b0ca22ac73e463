import csv
import json

import numpy as np
import pytest

from hvdtrain import InputError
from hvdtrain.metrics.counting import calibration_error, interval
from hvdtrain.metrics.findings import find_details
from hvdtrain.metrics.single_label import NO_ANSWER, SingleLabelScores
from hvdtrain.runs.details import read_details, remove_details, write_details
from hvdtrain.strategy.table import Synthetic

NAMES = ("=cat()", "dog\rwolf", "n01440764", "absent")


def scores_of(labels, predictions, confidences=0.9):
    labels = np.array(labels)
    predictions = np.array(predictions)
    ranks = np.where(predictions == NO_ANSWER, np.inf, labels != predictions)
    return SingleLabelScores(labels, ranks, ranks, predictions, np.broadcast_to(confidences, labels.shape))


def rows_of(file):
    with file.open(newline="") as text:
        return list(csv.DictReader(text))


EXAMPLE = scores_of([0, 0, 0, 0, 1, 1, 2], [0, 0, 0, 1, 1, 0, NO_ANSWER], [0.9, 0.9, 0.9, 0.5, 0.5, 0.9, np.nan])


def found():
    return find_details(EXAMPLE, NAMES, Synthetic(), 7, lambda: None)


def test_the_figures_of_a_worked_example():
    assert EXAMPLE.summary()["balanced_top1"] == pytest.approx((3 / 4 + 1 / 2 + 0) / 3)
    assert [it[1:7] for it in EXAMPLE.classes(NAMES)] == [
        (4, 4, 3, 0.75, 0.75, 0.75),
        (2, 2, 1, 0.5, 0.5, 0.5),
        (1, 0, 0, None, 0, 0),
        (0, 0, 0, None, None, None),
    ]
    assert EXAMPLE.confusions() == [(0, 0, 3), (0, 1, 1), (1, 0, 1), (1, 1, 1)]
    assert calibration_error(EXAMPLE.calibration()) == pytest.approx(4 / 6 * (0.9 - 0.75))
    assert [(it.record, it.confidence) for it in found()[1]] == [(5, 0.9), (3, 0.5), (6, None)]


@pytest.mark.parametrize(
    ("labels", "predictions", "expected"),
    [
        ([0] * 60 + [1], [0] * 61, {"name": NAMES[0], "share": 1, "is_majority": True}),
        ([0, 1] * 30, [1] * 60, {"name": NAMES[1], "share": 1, "is_majority": False}),
        ([0] * 60 + [1], [0] * 60 + [1], None),  # nearly always one answer, and rightly
        ([0] * 60, [0] * 60, None),
        ([0, 1], [NO_ANSWER] * 2, None),
    ],
)
def test_a_model_with_only_one_answer_is_told_from_a_good_one_on_uneven_data(labels, predictions, expected):
    assert scores_of(labels, predictions).only_answer(NAMES) == expected


def test_details_are_read_back_exactly_and_names_stay_text(tmp_path):
    details, mistakes = found()
    write_details(tmp_path, details, mistakes)
    assert read_details(tmp_path) == details
    assert [row["display_name"] for row in rows_of(tmp_path / "classes.csv")] == [
        "'=cat()",
        NAMES[1],
        "tench",
        "absent",
    ]
    assert rows_of(tmp_path / "confusion.csv")[1] == {"actual": "'=cat()", "predicted": NAMES[1], "images": "1"}
    assert [row["source"] for row in rows_of(tmp_path / "mistakes.csv")] == ["vector 5", "vector 3", "vector 6"]


def test_a_users_own_files_are_neither_overwritten_nor_removed(tmp_path):
    (tmp_path / "classes.csv").write_text("mine")
    with pytest.raises(InputError, match=r"holds classes\.csv, which hvdtrain did not write"):
        write_details(tmp_path, *found())
    remove_details(tmp_path)
    (tmp_path / "classes.csv").rename(tmp_path / "notes.txt")
    write_details(tmp_path, *found())
    remove_details(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_write_that_was_cut_short_reads_as_none_and_can_be_repeated(tmp_path):
    write_details(tmp_path, *found())
    (tmp_path / "mistakes.csv").unlink()
    (tmp_path / "mistakes.csv").mkdir()
    with pytest.raises(IsADirectoryError):
        write_details(tmp_path, *found())
    assert read_details(tmp_path) is None
    (tmp_path / "mistakes.csv").rmdir()
    write_details(tmp_path, *found())
    assert read_details(tmp_path).step == 7


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "details.json").write_text(json.dumps({"format": 99, "hvdtrain": "9", "scores": {}}))
    with pytest.raises(InputError, match="needs a newer hvdtrain"):
        read_details(tmp_path)


def test_the_interval_is_wilsons():
    assert interval("x", 81, 263) == pytest.approx({"x_low": 0.2553, "x_high": 0.3662}, abs=1e-4)  # Newcombe 1998
    assert interval("x", 0, 20) == pytest.approx({"x_low": 0, "x_high": 0.1611}, abs=1e-4)


def test_the_interval_of_a_mean_over_classes_covers_the_truth():
    recalls = np.array([0.95, 0.8, 0.5])
    counts = np.array([200, 50, 12])
    limits = [interval("x", hits, counts) for hits in np.random.default_rng(0).binomial(counts, recalls, (1000, 3))]
    assert 0.93 < np.mean([it["x_low"] <= recalls.mean() <= it["x_high"] for it in limits]) < 0.97
