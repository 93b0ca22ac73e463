"""Writes CSV in which user-supplied names stay plain text, even when opened in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any


def csv_text(rows: Iterable[Sequence[str | float | None]]) -> str:
    """Returns the rows as CSV text. None becomes an empty cell."""
    out = io.StringIO()
    for row in rows:
        cells = list(map(_cell, row))
        # The csv writer quotes only cells that hold its own line ending, but readers also end a row at a bare CR.
        quoting: Any = csv.QUOTE_ALL if any("\r" in cell for cell in cells) else csv.QUOTE_MINIMAL
        csv.writer(out, lineterminator="\n", quoting=quoting).writerow(cells)
    return out.getvalue()


def _cell(value: str | float | None) -> str:
    if isinstance(value, str):  # a spreadsheet would evaluate a name that starts like a formula
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return "" if value is None else f"{value:.6f}" if isinstance(value, float) else str(value)
