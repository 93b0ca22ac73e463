"""Draws curves, for `plan --plot` and the report."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra
from hvdtrain.strategy.plan import Plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart, followed by three of Paul Tol's colours.
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #000000 #882255 #999933 #332288".split()  # noqa: SIM905
_BUCKETS = 400  # about one per pixel
_MOST_MARKERS = 30
_CHARACTER_WIDTH = 0.017  # the width of a character in a span's label, as a fraction of the axis
_GREY = "#57606a"


class Span(NamedTuple):
    start: float
    end: float
    label: str


@dataclass(frozen=True)
class Curve:
    x: np.ndarray
    y: np.ndarray  # NaN leaves a gap
    colour: str
    has_markers: bool = False
    line: str = "-"
    name: str | None = None  # the curve's id in the SVG


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def draw_schedule(plan: Plan, out: Path) -> None:
    figure = _figure(8, 5)
    figure.set_layout_engine("constrained")
    rate, batch = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    steps = [plan.at(step) for step in steps_to_draw(plan, plan.total_steps)]
    epochs = np.array([at.fractional_epoch for at in steps])
    end = plan.epochs_after(plan.total_steps)
    spans = [Span(*phase.epoch, size_label(phase.image_size)) for phase in plan.table.phases]
    _plot(rate, [Curve(epochs, np.array([at.lr for at in steps]), colour(0))], spans, end, ylabel="rate")
    batches = Curve(epochs, np.array([at.phase.global_batch for at in steps]), colour(0))
    _plot(batch, [batches], [it._replace(label="") for it in spans], end, ylabel="global batch", xlabel="epoch")
    try:
        figure.savefig(out, dpi=150)
    except (OSError, ValueError) as error:
        raise InputError(f"--plot {out}: cannot be written: {error}.") from error


def steps_to_draw(plan: Plan, end: int) -> list[int]:
    """Returns enough steps before `end` for a smooth curve, including the first and last step of every phase."""
    edges = {step for phase in plan.phases for step in (phase.start_step, phase.end_step - 1)}
    return sorted(step for step in {*edges, *range(0, end, 1 + end // (2 * _BUCKETS)), end - 1} if 0 <= step < end)


def chart_svg(curves: Sequence[Curve], spans: Sequence[Span], right: float, **settings: Any) -> str:
    """Returns a chart as SVG.

    `settings` are Matplotlib axes properties. Values above their `ylim` are marked at the top edge.
    """
    figure = _figure(5.2, 3)
    figure.subplots_adjust(left=0.115, right=0.975, bottom=0.15, top=0.925)  # fixed margins, so that all charts line up
    _plot(figure.subplots(), curves, spans, right, **settings)
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # keeps text as text, and makes the ids repeatable
        figure.savefig(
            svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def size_label(size: Sequence[int]) -> str:
    return "" if max(size) == 1 else f"{size[0]} px" if size[0] == size[1] else f"{size[0]}x{size[1]}"


def points_to_keep(y: np.ndarray) -> np.ndarray:
    """Returns the indices of the points to draw.

    Each bucket keeps its lowest point, its highest point and its first gap, so that no spike is lost.
    """
    if len(y) <= 2 * _BUCKETS:
        return np.arange(len(y))
    kept = {0, len(y) - 1}
    for places in np.array_split(np.arange(len(y)), _BUCKETS):
        is_gap = np.isnan(y[places])
        kept.update(places[is_gap][:1])
        if (numbers := places[~is_gap]).size:
            kept.update(numbers[[y[numbers].argmin(), y[numbers].argmax()]])
    return np.array(sorted(kept))


def labels_that_fit(spans: Sequence[Span], right: float) -> list[Span]:
    """Merges neighbouring spans that have the same label, and returns those whose label fits.

    A label that is wider than its span loses its unit, and is dropped if it still does not fit.
    """
    joined: list[Span] = []
    for span in spans:
        start = joined.pop().start if joined and joined[-1].label == span.label else span.start
        joined.append(span._replace(start=start))
    fitting = []
    for span in joined:
        room = (span.end - span.start) / right / _CHARACTER_WIDTH
        if label := next((it for it in (span.label, span.label.removesuffix(" px")) if len(it) + 0.5 <= room), ""):
            fitting.append(span._replace(label=label))
    return fitting


def _figure(width: float, height: float) -> "Figure":
    require_extra("report", "matplotlib", "Drawing charts")
    from matplotlib.figure import Figure

    return Figure((width, height))


def _plot(axes: "Axes", curves: Sequence[Curve], spans: Sequence[Span], right: float, **settings: Any) -> None:
    right = right or 1
    for span in spans[1::2]:
        axes.axvspan(span.start, span.end, color="#eef1f5", linewidth=0, zorder=0)
    for start, end, label in labels_that_fit(spans, right):
        axes.text(
            (start + end) / 2, 1.02, label, transform=axes.get_xaxis_transform(), ha="center", size=8, color=_GREY
        )
    for curve in curves:
        _draw(axes, curve, settings.get("ylim", (0, np.inf))[1])
    axes.set(xlim=(0, 1.01 * right), **settings)
    if "ylim" not in settings:
        axes.set_ylim(bottom=0, top=1.05 * max((float(np.nanmax(it.y, initial=0)) for it in curves), default=0) or 1)
    axes.grid(axis="y", color="#d8dee4", linewidth=0.5)
    axes.set_axisbelow(True)
    axes.tick_params(colors=_GREY, labelsize=9)
    axes.xaxis.label.set(color=_GREY, size=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", which="both", length=0)
    axes.spines["bottom"].set_color(_GREY)


def _draw(axes: "Axes", curve: Curve, top: float) -> None:
    kept = points_to_keep(curve.y)
    x = curve.x[kept]
    y = curve.y[kept]
    is_sparse = np.isfinite(y).sum() <= (_MOST_MARKERS if curve.has_markers else 1)
    style: dict[str, Any] = {"color": curve.colour, "linewidth": 1.3}
    # Values are clipped, because renderers overflow when drawing a line to 1e19.
    (line,) = axes.plot(x, y.clip(max=10 * top), curve.line, marker="o" if is_sparse else "", markersize=3, **style)
    line.set(gid=curve.name, clip_on=not is_sparse or bool((y > top).any()))  # a marker at 100% is not cut in half
    leaves = np.diff(y > top, prepend=False) & (y > top)
    if leaves.any():
        axes.plot(x[leaves], np.full(leaves.sum(), top), "^", markersize=5, clip_on=False, **style)
