"""Splits the cells of a multi-label list into their labels."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from hvdtrain.datasets.sources.layouts.list_rows import Row
from hvdtrain.datasets.sources.layouts.list_table import FLAG, YES
from hvdtrain.errors import InputError

_BRACKETED = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*)\)", re.DOTALL)  # a list as Python or NumPy prints it
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_DECIMAL_COMMA = re.compile(r"\d+,0+(?:e[-+]?\d+)?", re.IGNORECASE)


def split_labels(splits: Mapping[str, list[Row]]) -> tuple[dict[str, list[Row]], str]:
    """Returns the rows with one label per item of `labels`, and a phrase that says how the labels were separated."""
    mark = _separating_mark([row for rows in splits.values() for row in rows])
    result = {split: [_with_labels_split(row, mark) for row in rows] for split, rows in splits.items()}
    rows = [row for group in result.values() for row in group]
    flags = [row for row in rows if not row.class_columns and all(map(FLAG.fullmatch, row.labels))]
    # Rows such as `a.jpg 0 1 1 0` have a flag for each class. They do not mean the classes 0 and 1.
    if len(flags) == len(rows) and len({len(row.labels) for row in rows}) == 1 and len(rows[0].labels) > 1:
        return {split: list(map(_as_flags, group)) for split, group in result.items()}, ", as a 0 or 1 for each class"
    for row in (row for row in flags if len(row.labels) > 2):
        raise InputError(f"{row.place}: seems to have a 0 or 1 for each class, but not all lines have as many.")
    for row in (row for row in rows if "-1" in row.labels):
        raise InputError(f"{row.place}: has the label -1. Write 0 for a no, or leave the label out.")
    return result, f", separated by {mark!r}" if mark else ""


def _as_flags(row: Row) -> Row:
    marked = tuple(str(number) for number, flag in enumerate(row.labels) if YES.fullmatch(flag))
    return row._replace(labels=marked, class_columns=len(row.labels))


def _with_labels_split(row: Row, mark: str) -> Row:
    return (
        row if row.class_columns else row._replace(labels=tuple(it for c in row.labels for it in _split(c, mark, row)))
    )


def _separating_mark(rows: list[Row]) -> str:
    """Returns the character that separates the labels in all lists, or "" if there is none.

    It is the first of `|`, `;` and `,` that occurs, because class names may contain the others. A space is tried last.
    """
    cells = [cell for row in rows if not row.class_columns for cell in row.labels]
    if all(map(_DECIMAL_COMMA.fullmatch, cells)) or any(_BRACKETED.fullmatch(c) and _QUOTED.search(c) for c in cells):
        return ""
    has_cells_for_labels = any(len(row.labels) > 1 and not row.class_columns for row in rows)
    has_rows_for_labels = len({(row.found.file, row.labels) for row in rows}) > len({row.found.file for row in rows})
    marks = "|" if has_cells_for_labels else "|;," if has_rows_for_labels else "|;, "
    return next((mark for mark in marks if any(mark in cell for cell in cells)), "")


def _split(cell: str, mark: str, row: Row) -> list[str]:
    if brackets := _BRACKETED.fullmatch(cell):
        with suppress(ValueError, RecursionError):
            match json.loads(cell):
                case {"choices": [*names]} | [*names] if all(type(name) in (str, int) for name in names):
                    return [str(name) for name in names]  # Label Studio writes the form with "choices"
        if re.search(r"""['"]\s*:|^.\s*[\[{]""", cell):
            raise InputError(f"{row.place}: {cell[:80]} is not a plain list of labels. Write one, as in cat|dog.")
        cell = "".join(filter(None, brackets.groups()))
        if quoted := _QUOTED.findall(cell):
            return ["".join(pair) for pair in quoted]
    return list(filter(None, map(str.strip, cell.split(mark.strip() or None) if mark else [cell])))
