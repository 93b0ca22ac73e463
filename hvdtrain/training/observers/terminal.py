"""Shows a run in the terminal: a progress bar, and the records as a table that fits in 80 columns."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TextIO

from hvdtrain.runs.logs import Record, text_line
from hvdtrain.strategy.plan import Plan, PlannedStep
from hvdtrain.terminal import Progress, duration, wants_columns
from hvdtrain.training.observers import Observer

_WIDTHS = {
    "step": 7,
    "epoch": 7,
    "time": 9,
    "size": 7,
    "rate": 8,
    "loss": 7,
    "top-1": 7,
    "top-5": 7,
    "img/s": 7,
    "wait": 4,
}
_NAME_WIDTH = _WIDTHS["size"] + 1 + _WIDTHS["rate"]  # an evaluation's name spans these two columns
_ROWS_A_HEADER = 20  # so that a header is always on the screen
_SECONDS_BETWEEN_DETAILS = 2


class Terminal(Observer):
    def __init__(self, screen: TextIO, plan: Plan, keeps: Callable[[Record], bool]) -> None:
        self._screen = screen
        self._plan = plan
        self._keeps = keeps
        self._text = Columns().text if wants_columns(screen) else text_line
        self._showing = ExitStack()
        self._bar: Progress | None = None
        self._detail = ""
        self._detail_time = time.monotonic()

    def before_step(self, at: PlannedStep) -> None:
        if self._bar is None:
            self._bar = self._showing.enter_context(Progress("step", self._plan.total_steps, at.step, time_left=False))

    def on_record(self, record: Record) -> None:
        if self._keeps(record):
            print(f"{self._text(record)}\n", end="", file=self._screen, flush=True)
        if self._bar and record["kind"] == "train":
            if time.monotonic() - self._detail_time > _SECONDS_BETWEEN_DETAILS:
                self._detail = progress_detail(self._plan, record)
                self._detail_time = time.monotonic()
            self._bar.advance(detail=self._detail)

    def on_end(self, summary: dict[str, Any]) -> None:
        self.close()

    def close(self) -> None:
        self._showing.close()


def progress_detail(plan: Plan, record: Record) -> str:
    """Returns the text beside the progress bar. The time left assumes that step time is proportional to pixels."""
    pixels_left = sum(
        (phase.end_step - max(phase.start_step, record["step"] + 1))
        * phase.global_batch
        * math.prod(phase.settings.image_size)
        for phase in plan.phases[record["phase"] - 1 :]
    )
    speed = record["images_per_second"]
    left = duration(pixels_left / math.prod(record["image_size"]) / speed)
    accuracy = f"top-1 {record['top1']:.0%}, " if "top1" in record else ""
    return (
        f"phase {record['phase']}/{len(plan.phases)}, loss {record['loss']:.3f}, {accuracy}"
        f"{speed:,.0f} img/s, input wait {record['input_wait']:.0%}, {left} left"
    )


class Columns:
    def __init__(self) -> None:
        self._rows = 0

    def text(self, record: Record) -> str:
        """Returns the record's rows, under a header if one is due."""
        lines = []
        for row in [_step_row(record)] if record["kind"] == "train" else _evaluation_rows(record):
            lines += [_aligned(list(_WIDTHS)), row] if self._rows % _ROWS_A_HEADER == 0 else [row]
            self._rows += 1
        return "\n".join(lines)


def _step_row(record: Record) -> str:
    size = "x".join(map(str, dict.fromkeys(record["image_size"])))
    speed = [f"{record['images_per_second']:.0f}", f"{record['input_wait']:.0%}"]
    return _aligned([*_place(record), "" if size == "1" else size, f"{record['lr']:.3g}", *_scores(record), *speed])


def _evaluation_rows(record: Record) -> Iterator[str]:
    named = [("evaluation", record), ("raw weights", record.get("raw")), *record.get("sets", {}).items()]
    for name, scores in named:
        if scores:
            name = name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
            cells = [*_place(record), name, *_scores(scores)]
            widths = [*(_WIDTHS[it] for it in ("step", "epoch", "time")), _NAME_WIDTH]
            yield _aligned(cells, [*widths, *(_WIDTHS[it] for it in ("loss", "top-1", "top-5"))]) + _remark(scores)


def _remark(scores: Record) -> str:
    if "map" in scores:
        return f"  mAP {scores['map']:.2%}"
    balanced = f"{scores['balanced_top1']:.2%}"
    return "" if balanced == f"{scores['top1']:.2%}" else f"  bal. {balanced}"


def _place(record: Record) -> list[str]:
    return [str(record["step"]), f"{record['epoch']:.2f}", duration(record["seconds"])]


def _scores(scores: Record) -> list[str]:
    loss = math.nan if scores["loss"] is None else scores["loss"]
    accuracies = [f"{scores[it]:.2%}" if it in scores else "-" for it in ("top1", "top5")]
    return [format(loss, ".3f" if abs(loss) < 999 else ".1e"), *accuracies]


def _aligned(cells: Sequence[str], widths: Sequence[int] = tuple(_WIDTHS.values())) -> str:
    return " ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
