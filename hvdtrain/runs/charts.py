"""Charts of a schedule and of runs."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra
from hvdtrain.runs.logs import Record
from hvdtrain.strategy.plan import Plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
_MAX_POINTS = 1500

Span = tuple[float, float, str]
Curve = tuple[int, Sequence[float], Sequence[float | None], str]  # run, x, y, line style


def draw_schedule(plan: Plan, out: Path) -> None:
    figure = _figure(8, 5)
    rate, batch = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    edges = {step for phase in plan.phases for step in (phase.start_step, phase.end_step - 1)}
    steps = [
        plan.at(step) for step in sorted(edges.union(range(0, plan.total_steps, 1 + plan.total_steps // _MAX_POINTS)))
    ]
    epochs = [at.fractional_epoch for at in steps]
    spans = [(*phase.epoch, size_label(phase.image_size)) for phase in plan.table.phases]
    _plot(rate, [(0, epochs, [at.lr for at in steps], "-")], spans, ylabel="rate")
    unlabelled = [(start, end, "") for start, end, _ in spans]
    _plot(
        batch,
        [(0, epochs, [at.phase.global_batch for at in steps], "-")],
        unlabelled,
        ylabel="global batch",
        xlabel="epoch",
    )
    try:
        figure.savefig(out, dpi=150)
    except (OSError, ValueError) as error:
        raise InputError(f"--plot {out}: cannot be written: {error}.") from error


def chart_svg(curves: Sequence[Curve], spans: Sequence[Span], **labels: str) -> str:
    figure = _figure(5.4, 3.1)
    _plot(figure.subplots(), curves, spans, **labels)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def phase_spans(training: Sequence[Record], end: float, unit: float) -> list[Span]:
    """Each phase from its first logged step to the next phase's."""
    firsts = list({record["phase"]: record for record in reversed(training)}.values())[::-1]
    starts = [record["seconds"] / unit for record in firsts]
    ends = [*starts[1:], end / unit]
    return [(a, b, size_label(record["image_size"])) for a, b, record in zip(starts, ends, firsts, strict=False)]


def size_label(size: Sequence[int]) -> str:
    return "" if max(size) == 1 else f"{size[0]} px" if size[0] == size[1] else f"{size[0]}x{size[1]}"


def _figure(width: float, height: float) -> "Figure":
    require_extra("report", "matplotlib", "Drawing charts")
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _plot(axes: "Axes", curves: Sequence[Curve], spans: Sequence[Span], **labels: Any) -> None:
    for number, (start, end, label) in enumerate(spans):
        axes.axvspan(start, end, color="#e6e9ee" if number % 2 else "#f5f6f8", linewidth=0, zorder=0)
        axes.text(
            (start + end) / 2,
            1.01,
            label,
            transform=axes.get_xaxis_transform(),
            ha="center",
            va="bottom",
            size=8,
            color="#555",
        )
    for run, x, y, style in curves:
        stride = 1 + len(x) // _MAX_POINTS
        values = [float("nan") if value is None else value for value in y[::stride]]
        axes.plot(x[::stride], values, style, color=COLOURS[run % len(COLOURS)], linewidth=1.3, markersize=3)
    axes.set(**labels)
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
