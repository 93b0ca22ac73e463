"""The report's charts. For one run, related curves share a chart. For several runs, each chart compares one metric."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.runs.charts import Curve, chart_svg, colour
from hvdtrain.runs.report.recorded import AXES, RecordedRun

_PLAUSIBLE_LOSS = 12  # the loss of random guessing among 160,000 classes
_LOSS_HEADROOM = 3
_RATES_APART = 30  # above this ratio between learning rates, the lowest would look flat on a linear axis


class Series(NamedTuple):
    title: str
    kind: str  # the kind of record to read
    keys: tuple[str, ...]  # the path of keys to the value within a record


class Chart(NamedTuple):
    title: str
    series: list[Series]
    is_percent: bool = False


class Line(NamedTuple):
    colour: str
    run: RecordedRun
    series: Series
    name: str  # the name shown to readers
    id: str


class DrawnChart(NamedTuple):
    title: str
    legend: list[Line]
    svg: str
    notes: list[tuple[Line, str]]


def charts(runs: Sequence[RecordedRun], axis: str) -> Iterator[DrawnChart | None]:
    for chart in _wanted(runs):
        if len(runs) == 1:
            lines = [Line(colour(n), runs[0], it, it.title, "") for n, it in enumerate(chart.series)]
            yield _drawn(chart.title, chart, lines, runs, axis)
            continue
        for number, series in enumerate(chart.series):
            lines = [Line(colour(n), run, series, run.name, f"run{n}-{axis}-{number}") for n, run in enumerate(runs)]
            yield _drawn(series.title, chart, lines, runs, axis)


def value_of(record: dict[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        record = record.get(key) if isinstance(record, dict) else None  # type: ignore[assignment]
    return record


def scores_to_show(runs: Sequence[RecordedRun]) -> list[Series]:
    """Returns the metrics that at least one run has and that are informative, unlike top-5 with three classes."""
    evaluations = [record for run in runs for record in run.of_kind("eval")]
    main, name = ("map", "mAP") if any("map" in it for it in evaluations) else ("top1", "Top-1")
    sets = dict.fromkeys(key for it in evaluations for key in it.get("sets", {}))
    titles: dict[tuple[str, ...], str] = {(main,): name, ("top1",): "Top-1"}
    if any(abs(it.get("balanced_top1", it["top1"]) - it["top1"]) > 1e-3 for it in evaluations):
        titles["balanced_top1",] = "Balanced top-1"
    if any(it["top5"] < 1 for it in evaluations):
        titles["top5",] = "Top-5"
    titles["raw", main] = f"{name}, raw weights"
    for key in sets:
        titles["sets", key, main] = f"{name} on {key}"
    return [
        Series(title, "eval", keys)
        for keys, title in titles.items()
        if any(value_of(it, keys) is not None for it in evaluations)
    ]


def _wanted(runs: Sequence[RecordedRun]) -> list[Chart]:
    losses = [Series("Training loss", "train", ("loss",)), Series("Validation loss", "eval", ("loss",))]
    return [
        Chart("Accuracy", scores_to_show(runs), is_percent=True),
        Chart("Loss", losses),
        Chart("Learning rate", [Series("Learning rate", "train", ("lr",))]),
        Chart("Images a second", [Series("Images a second", "train", ("images_per_second",))]),
        Chart("Waiting for input", [Series("Waiting for input", "train", ("input_wait",))], is_percent=True),
    ]


def _drawn(title: str, chart: Chart, lines: list[Line], runs: Sequence[RecordedRun], axis: str) -> DrawnChart | None:
    right = max(run.end(axis) for run in runs)
    unit, unit_name = _unit(axis, right)
    drawn = {}
    for number, line in enumerate(lines):
        x, y = _points(line, axis)
        if np.isfinite(y).any():
            y = y * (100 if chart.is_percent else 1)
            drawn[number] = Curve(x / unit, y, line.colour, line.series.kind == "eval", name=line.id or None)
    if not drawn:
        return None
    lines = [lines[number] for number in drawn]
    curves = list(drawn.values())
    scale = _scale(chart, lines, curves)
    phases = [run.phases(axis) for run in runs]
    # Phases are shown only if all runs share them. A run that ended early only has to match the others' first phases.
    spans = max(phases, key=lambda it: it[-1].end if it else 0)
    is_shared = all(
        [(a.start, a.label) for a in own] == [(a.start, a.label) for a in spans[: len(own)]] for own in phases
    )
    spans = [it._replace(start=it.start / unit, end=it.end / unit) for it in spans] if is_shared else []
    has_legend = len(runs) == 1 and (len(lines) > 1 or lines[0].name != title)
    return DrawnChart(
        title + (", %" if chart.is_percent else ""),
        lines if has_legend else [],
        chart_svg(curves, spans, right / unit, xlabel=unit_name, **scale),
        list(_off_the_scale(lines, curves, scale["ylim"][1])) if "ylim" in scale else [],
    )


def _unit(axis: str, right: float) -> tuple[float, str]:
    if axis == "epoch":
        return 1, "epoch"
    return (3600, "hours") if right > 4 * 3600 else (60, "minutes") if right > 120 else (1, "seconds")


def _points(line: Line, axis: str) -> tuple[np.ndarray, np.ndarray]:
    if line.series.keys == ("lr",):
        return line.run.rates(axis)
    records = line.run.of_kind(line.series.kind)
    x = [it[AXES[axis]] for it in records]
    y = [value_of(it, line.series.keys) for it in records]
    return np.array(x, float), np.array(y, float)


def _scale(chart: Chart, lines: list[Line], curves: list[Curve]) -> dict[str, Any]:
    peaks = [float(np.nanmax(curve.y)) for curve in curves]
    if chart.is_percent:
        return {"ylim": (0, min(100, max(5, 1.1 * max(peaks))))}
    if lines[0].series.keys == ("loss",):
        return {"ylim": (0, _top_of_losses(lines, curves))}
    if lines[0].series.keys == ("lr",) and max(peaks) > _RATES_APART * min(peaks) > 0:
        return {"yscale": "log", "ylim": (min(peaks) / 100, 2 * max(peaks))}
    return {}


def _top_of_losses(lines: list[Line], curves: list[Curve]) -> float:
    """Returns the top of the loss axis, based on the initial losses.

    The axis is high enough to show a spike, but does not stretch to fit a run that has diverged.
    """
    values = [curve.y[np.isfinite(curve.y)] for curve in curves]
    at_step_0 = [record["loss"] or 0 for line in lines for record in line.run.of_kind("train")[:1]]
    ceiling = _LOSS_HEADROOM * max([0.1, *at_step_0, *(it[0] for it in values if it[0] < _PLAUSIBLE_LOSS)])
    sound = [it for it in values if it[-1] <= ceiling] or values
    return 1.08 * max(float(it[it <= ceiling].max(initial=0)) for it in sound) or ceiling


def _off_the_scale(lines: list[Line], curves: list[Curve], top: float) -> Iterator[tuple[Line, str]]:
    for line, curve in zip(lines, curves, strict=True):
        facts = [f"goes off the scale, to {np.nanmax(curve.y):.3g}"] if np.nanmax(curve.y) > top else []
        if line.series.keys == ("loss",) and (gaps := np.isnan(curve.y).sum()):
            facts.append(f"is not finite at {gaps:,} point(s)")
        if facts:
            yield line, f"{line.name} {', and '.join(facts)}."
