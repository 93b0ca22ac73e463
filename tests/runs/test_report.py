"""The report's page, from run folders that are written here so that each holds a known difficulty."""

import json
import math
import re

import numpy as np
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.metrics import counting
from hvdtrain.runs import logs
from hvdtrain.runs.charts import Span, labels_that_fit, points_to_keep
from hvdtrain.runs.details import Details, Mistake, write_details
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.report import RecordedRun
from hvdtrain.strategy.loading import table_from_values
from hvdtrain.strategy.plan import Plan
from tests.jobs import jpeg_of

IMAGES = 100
PHASES = [
    {"epoch": [0, 1], "lr": [0, 0.4], "batch_size": 10, "image_size": 16},
    {"epoch": [1, 2], "lr": [0.4, 0], "lr_method": "cosine", "batch_size": 10, "image_size": 32},
]


def write_run(path, logged=(0, 19), loss=lambda step: 2 - step / 20, summary=None, **keys):
    """20 steps. One at 16 px takes a second, and one at 32 px four."""
    table = table_from_values({"ranks": 1, "phases": PHASES} | keys)
    plan = Plan(table, IMAGES)
    folder = RunFolder(path)
    records = [
        {"kind": "train", "step": step, "epoch": step / 10, "loss": loss(step), "lr": plan.at(step).lr}
        | {"top5": 1, "total_loss": loss(step), "batch_size": 10, "image_size": [16, 16]}
        | {"images_per_second": 9.0, "input_wait": 0.0, "seconds": step + 1 + 3 * max(step - 9, 0)}
        for step in logged
    ]
    records.append({"kind": "eval", "step": 20, "epoch": 2, "top1": 0.8, "top5": 1, "loss": loss(19), "seconds": 50})
    records[-1] |= {"number": 1, "time": "2019-01-07 23:27:29"}
    path.mkdir(parents=True)
    folder.table.write_text(json.dumps(table.to_json()))
    folder.metrics.write_text("".join(map(logs.metrics_line, records)))
    ours = {"format": 1, "hvdtrain": "0", "status": "done", "step": 20, "train_images": [IMAGES] * 2}
    folder.write_summary(ours | (summary or {}))
    return path


def add_details(run, names, labels, answers):
    counted = labels, answers, labels[labels == answers]
    classes = counting.class_scores(names, *(np.bincount(it, minlength=len(names)) for it in counted))
    picture = jpeg_of(np.zeros((8, 8, 3), np.uint8))
    wrong = [
        Mistake(f"<i>{at}.jpg", at, names[labels[at]], names[answers[at]], 0.9, picture)
        for at in np.flatnonzero(labels != answers).tolist()
    ]
    scores = {"count": len(labels)}
    details = Details(20, scores, classes, counting.confusions(labels, answers), [], None, len(wrong), wrong[:48])
    write_details(RunFolder(run).details, details, wrong)


@pytest.fixture
def page_of(cli, tmp_path):
    def report(*words):
        cli("report", *words, "--out", tmp_path / "page.html")
        return BeautifulSoup((tmp_path / "page.html").read_text(), "html.parser")

    return report


def cells(table):
    return [[cell.text for cell in row.find_all("td")] for row in table.tbody.find_all("tr")]


def test_two_log_lines_still_give_the_cosine_and_the_phases(tmp_path):
    run = RecordedRun.read(write_run(tmp_path / "run"))
    epochs, rates = run.rates("epoch")
    assert epochs == pytest.approx(np.arange(20) / 10)
    assert rates[10:] == pytest.approx([0.2 * (1 + math.cos(math.pi * step / 10)) for step in range(10)])
    assert run.phases("epoch") == [Span(0, 1, "16 px"), Span(1, 2, "32 px")]
    assert [it.end for it in run.phases("time")] == pytest.approx([10, 50])


@given(st.integers(801, 20_000), st.integers(0, 2**32 - 1))
def test_thinning_keeps_a_spike_a_dip_and_a_gap(length, seed):
    random = np.random.default_rng(seed)
    y = random.random(length)
    odd = random.choice(length, 3, replace=False)
    y[odd] = 9, -9, np.nan
    kept = points_to_keep(y)
    assert {0, *odd, length - 1} <= set(kept) and len(kept) <= 803


def test_a_label_is_shared_shortened_or_left_out_to_fit_its_phase():
    spans = [Span(0, 1, "64 px"), Span(1, 9, "96 px"), Span(9, 50, "128 px"), Span(50, 100, "128 px")]
    assert labels_that_fit(spans, 100) == [Span(1, 9, "96"), Span(9, 100, "128 px")]


def test_a_comparison_names_what_differs_and_a_diverged_run_leaves_the_axis_alone(page_of, tmp_path):
    failure = {"status": "failed", "diverged": True, "error": "the loss is not finite"}
    runs = [
        write_run(tmp_path / "a", range(20)),
        write_run(tmp_path / "b", range(20), seed=1),
        write_run(tmp_path / "c", range(20), lambda step: 2 * 10.0**step, failure, every_phase={"mixup": 0.2}),
    ]
    page = page_of(*runs, "--axis", "epoch")
    assert cells(page.select_one(".settings")) == [["seed", "0", "1", "0"], ["phases.mixup", "0", "0", "0.2"]]
    assert [row[:2] for row in cells(page.select_one(".overview"))] == [["a", "done"], ["b", "done"], ["c", "diverged"]]
    assert [it["id"] for it in page.select("input[checked]")] == ["epoch"]
    for axis, unit in (("time", "seconds"), ("epoch", "epoch")):
        chart = page.select_one(f".by-{axis}").find("h3", string="Training loss").parent
        ticks = [float(it.text) for it in chart.select('[id^="ytick"] text')]
        assert 2 <= max(ticks) < 3 and unit in chart.text
        assert "c goes off the scale, to 2e+19." in chart.text


def test_three_classes_get_a_matrix_and_names_stay_text(page_of, tmp_path):
    only = {"name": "<b>cat", "share": 0.95, "is_majority": True}
    run = write_run(tmp_path / "run", summary={"only_answer": only})
    add_details(run, ["<b>cat", "dog", "$fox"], np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 0, 0, 1, 0]))
    page = page_of(run)
    assert cells(page.select_one(".matrix")) == [["<b>cat", "3", "", ""], ["dog", "1", "1", ""], ["$fox", "1", "", ""]]
    assert [row[:3] for row in cells(page.select_one(".classes"))[:2]] == [["$fox", "1", "0.0%"], ["dog", "2", "50.0%"]]
    assert [it.small.text for it in page.select("figure:has(img)")] == ["<i>3.jpg", "<i>5.jpg"]
    assert "majority class: it answers '<b>cat' for 95.0%" in page.select_one(".warning").text


def test_a_thousand_classes_get_lists_with_the_worst_first(page_of, tmp_path):
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(1000), 50)
    answers = np.where(random.random(len(labels)) < 0.75, labels, random.integers(0, 1000, len(labels)))
    answers[labels == 700] = 7
    add_details(run := write_run(tmp_path / "run"), [f"kind {n}" for n in range(1000)], labels, answers)
    page = page_of(run)
    classes = cells(page.select_one(".classes"))
    pairs = cells(page.select_one(".pairs"))
    assert len(classes) == 1000 and classes[0][:3] == ["kind 700", "50", "0.0%"]
    assert len(pairs) == 100 and pairs[0] == ["kind 700", "kind 7", "50", "100.0%"]
    assert not page.select(".matrix") and len(re.findall("<img", str(page))) == 48


def test_a_run_that_failed_before_its_first_step_is_listed(page_of, tmp_path):
    early = write_run(tmp_path / "early", summary={"status": "failed", "step": 0, "error": "out of memory"})
    RunFolder(early).metrics.unlink()
    for runs in ([early], [early, write_run(tmp_path / "other")]):
        assert "early: out of memory" in page_of(*runs).select_one(".warning").text
