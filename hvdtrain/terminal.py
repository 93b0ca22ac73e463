"""Messages and progress bars. They go to standard error, so that standard output holds only results."""

import os
import sys
import time
from types import TracebackType
from typing import TextIO

from hvdtrain.errors import InputError, without_passwords

LOG_STYLE = "HVDTRAIN_LOG_STYLE"
_PLAIN_LINE_SECONDS = 15


def say(message: str) -> None:
    # Each message is a single write, so that lines from different ranks do not interleave.
    sys.stderr.write(without_passwords(message) + "\n")
    sys.stderr.flush()


def warn(message: str) -> None:
    say(f"hvdtrain: warning: {message}")


def wants_columns(stream: TextIO) -> bool:
    """Returns whether a person, rather than a program, is reading `stream`.

    Standard error must be a terminal too, because Open MPI gives a rank a terminal as standard output even when
    mpirun's own output is a pipe.
    """
    if style := os.environ.get(LOG_STYLE):
        if style not in ("columns", "lines"):
            raise InputError(f"{LOG_STYLE} is {style!r}, and should be columns or lines.")
        return style == "columns"
    is_notebook = type(stream).__module__.startswith("ipykernel.")
    return is_notebook or (stream.isatty() and sys.stderr.isatty())


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class Progress:
    """Shows a progress bar on a terminal, and otherwise prints an occasional plain line."""

    def __init__(self, title: str, total: int | None, completed: int = 0, time_left: bool = True) -> None:
        from rich import progress
        from rich.console import Console

        self._title = title
        self._total = total
        self._completed = completed
        self._plain_lines = not sys.stderr.isatty()
        self._last_line = time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            *([progress.TimeRemainingColumn()] if time_left else []),
            console=Console(stderr=True, soft_wrap=True),
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(title, total=total, completed=completed, detail="")

    def advance(self, count: int = 1, detail: str = "") -> None:
        self._completed += count
        self._bar.update(self._task, completed=self._completed, detail=detail)
        if self._plain_lines and time.monotonic() - self._last_line > _PLAIN_LINE_SECONDS:
            self._last_line = time.monotonic()
            of_total = f" of {self._total:,}" if self._total else ""
            say(f"{self._title}: {self._completed:,}{of_total} {detail}".rstrip())

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not self._bar.disable:
            self._bar.stop()
