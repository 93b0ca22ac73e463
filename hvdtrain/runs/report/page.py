"""Assembles the report page, which has no JavaScript and loads no other files."""

import base64
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any

import jinja2

from hvdtrain.datasets.imagenet import display_name
from hvdtrain.runs.charts import colour
from hvdtrain.runs.goodput import PARTS, describe_slow_rank, describe_time
from hvdtrain.runs.report.curves import Series, charts, scores_to_show, value_of
from hvdtrain.runs.report.mistakes import Findings
from hvdtrain.runs.report.recorded import AXES, RecordedRun
from hvdtrain.runs.report.settings import settings_of, settings_that_differ
from hvdtrain.terminal import duration


def dawnbench_tsv(run: RecordedRun) -> str:
    lines = ["epoch\thours\ttop1Accuracy\ttop5Accuracy"]
    for record in run.of_kind("eval"):
        hours = record["seconds"] / 3600
        top1 = 100 * record["top1"]
        top5 = 100 * record["top5"]
        lines.append(f"{record['epoch']:.4g}\t{hours:.6f}\t{top1:.3f}\t{top5:.3f}")
    return "\n".join(lines) + "\n"


def report_html(runs: Sequence[RecordedRun], axis: str = "time", price: float | None = None) -> str:
    """Returns the page. It holds the charts against both time and epoch, and shows `axis` first."""
    paths = [run.name for run in runs]
    runs = [replace(run, name=name) for run, name in zip(runs, _short_names(paths), strict=True)]
    scores = scores_to_show(runs)
    scored = {number: run for number, run in enumerate(runs) if run.details or run.of_kind("eval")}
    return (
        _templates()
        .get_template("page.html")
        .render(
            runs=runs,
            paths=paths,
            colour=colour,
            score_titles=[
                *(it.title for it in scores),
                *(f"Best {it.title.replace('Top', 'top')}" for it in scores[:1]),
            ],
            overview=[_overview_row(run, scores) for run in runs],
            warnings=[_warning(run) for run in runs],
            time_titles=[title.capitalize() for title in PARTS.values()],
            goodput={number: row for number, run in enumerate(runs) if (row := _goodput_row(run, price))},
            price=price,
            differences=list(settings_that_differ(runs)),
            axis=axis,
            charts={it: list(filter(None, charts(runs, it))) for it in AXES},
            findings={number: run.details and Findings(run.details) for number, run in scored.items()},
            settings=settings_of(runs[0]),
        )
    )


def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "display_name": display_name,
        "percent": _percent,
        "shell": shlex.join,
        "thousands": "{:,}".format,
    }
    return templates


def _percent(share: float | None, digits: int = 1) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def _short_names(paths: Sequence[str]) -> list[str]:
    """Returns the paths without their common leading folders."""
    parts = [PurePath(path).parts for path in paths]
    levels = zip(*(it[:-1] for it in parts), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels))) if len(paths) > 1 else 0
    return [str(PurePath(*own[shared:])) if shared else path for own, path in zip(parts, paths, strict=True)]


def _overview_row(run: RecordedRun, scores: Sequence[Series]) -> dict[str, Any]:
    summary = run.summary
    evaluations = run.of_kind("eval")
    step = summary["step"]
    total = summary.get("total_steps")
    progress = f"{step:,}" + (f" of {total:,}" if total and total != step else "")
    shown = [value_of(evaluations[-1], it.keys) if evaluations else None for it in scores]
    shown += [max((value_of(it, best.keys) or 0 for it in evaluations), default=None) for best in scores[:1]]
    return {
        "status": "diverged" if summary.get("diverged") and summary["status"] == "failed" else summary["status"],
        "cells": [progress, summary.get("world_size", ""), duration(run.seconds), *(_percent(it, 2) for it in shown)],
    }


def _goodput_row(run: RecordedRun, price: float | None) -> list[object]:
    if not (accounts := run.summary.get("goodput")):
        return []
    times = [accounts["seconds"], *(accounts["parts"][part] for part in PARTS)]
    return [_percent(accounts["fraction"]), accounts["interruptions"], *(describe_time(it, price) for it in times)]


def _warning(run: RecordedRun) -> str | None:
    """Returns the warning that follows the run's name, or None if nothing is wrong with the run."""
    if run.summary["status"] in ("failed", "stalled"):
        return f": {run.summary.get('detail', '')}"
    if only := run.summary.get("only_answer"):
        learned = "only learned the majority class" if only["is_majority"] else "not learned to tell classes apart"
        return f" has {learned}: it answers {only['name']!r} for {only['share']:.1%} of the images."
    return f": {describe_slow_rank(slow)}" if (slow := run.summary.get("slow_rank")) else None
