"""Reads one list file into rows, each with an image, its labels and its split."""

import posixpath
import re
import unicodedata
from typing import NamedTuple

from hvdtrain.datasets.files import AbsentFile, File
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.finder import Finder, Found
from hvdtrain.datasets.sources.layouts import list_columns
from hvdtrain.datasets.sources.layouts.list_table import FLAG, LABEL_TITLES, MISSING, YES, Table, cell, read_table
from hvdtrain.datasets.sources.naming import TEST, split_in
from hvdtrain.errors import InputError

_NO = re.compile(r"-1|0(?:[.,]0*)?|false|no|absent|negative", re.IGNORECASE)


class Row(NamedTuple):
    path: str
    labels: tuple[str, ...]  # in a multi-label list, each item may still hold several labels
    split: str | None
    found: Found
    listed_in: File
    line: int
    class_columns: int  # the number of class columns, if the labels are the names of the marked columns

    @property
    def label(self) -> str:
        return "|".join(self.labels)

    @property
    def place(self) -> str:
        return f"{self.listed_in}, line {self.line}"

    def without_image(self, cause: str = "does not exist") -> "Row":
        return self._replace(found=Found(AbsentFile(self.place, f"{self.path} {cause}"), self.path))


class ImageList(NamedTuple):
    rows: list[Row]
    used: set[str]  # the names of the columns that hold labels
    unused: set[str]
    other_lines: list[int]
    recognised: str  # the heading of the label column, if the column was recognised only by its contents


def read_list(name: str, file: File, finder: Finder, split: str, names: ColumnNames, multi_label: bool) -> ImageList:
    """Reads a list file. `split` is the split of the rows that do not state their own."""
    folder = posixpath.dirname(name)
    table, other_lines = read_table(file, lambda path: finder.find(path, folder), names, multi_label)
    chosen = names if names.label_column or names.class_columns else list_columns.recognise(table, multi_label)
    columns = list_columns.label_columns(table, chosen, multi_label)
    split_column = list_columns.split_column(table, [column for column in table.values if column not in columns])
    unused = [column for column in table.values if column not in columns and column != split_column]
    if multi_label:
        _refuse_denied_labels(table, unused)
    if not multi_label and len(table.heading) - 1 in columns:
        for line in (line for line, cells in table.rows.items() if len(cells) > len(table.heading)):
            raise InputError(f"{file}, line {line}: has more cells than the heading. Quote a label that has a comma.")
    classes = {c: cell(table.heading, c) or str(n) for n, c in enumerate(sorted(columns)) if chosen.class_columns}
    if all(title.startswith("label_") for title in classes.values()):  # pandas.get_dummies adds this prefix to `label`
        classes = {column: title.removeprefix("label_") for column, title in classes.items()}
    rows = []
    for line, cells in table.rows.items():
        labels = {column: value for column, value in enumerate(cells) if value and column in columns}
        for column in (column for column in labels if classes and not FLAG.fullmatch(labels[column])):
            raise InputError(f"{file}, line {line}: has {cells[column][:40]!r} under {classes[column]}. Write 0 or 1.")
        own = [classes.get(column, value) for column, value in labels.items() if not classes or YES.fullmatch(value)]
        own_split = None if split_column is None else _split_of(table, line, split_column)
        own = [] if own_split == TEST and not classes and all(map(MISSING.fullmatch, own)) else own
        path = cell(cells, table.path)
        found = finder.find(path, folder, own_split or split)
        composed = tuple(unicodedata.normalize("NFC", label) for label in own)
        row = Row(path, composed, own_split, found or Found(file, path), file, line, len(classes))
        rows.append(row if found else row.without_image())
    if any(row.labels for row in rows) and not (multi_label and any(it.labels for it in rows if it.split == TEST)):
        rows = [row for row in rows if row.labels or row.split != TEST]
    title = chosen.label_column if chosen != names and table.heading else None
    recognised = title if title and title.lower() not in LABEL_TITLES else ""
    return ImageList(rows, set(map(table.name, columns)), set(map(table.name, unused)), other_lines, recognised)


def _split_of(table: Table, line: int, column: int) -> str:
    value = cell(table.rows[line], column)
    if list_columns.SPLIT_FLAG.fullmatch(title := cell(table.heading, column)) and FLAG.fullmatch(value):
        value = title[2:] if YES.fullmatch(value) else "val" if "train" in title.lower() else "train"
    if not (word := split_in(value)):
        raise InputError(f"{table.file}, line {line}: the split {value[:80]!r} is not train, val or test. Correct it.")
    return word


def _refuse_denied_labels(table: Table, unused: list[int]) -> None:
    """Raises InputError if an unused column may say that a row's label does not apply.

    This occurs in lists with one row per label, such as those of Open Images with their Confidence column.
    """
    for column in (column for column in unused if len(table.values[column]) <= 3):
        denials = {cell(it, table.path): line for line, it in table.rows.items() if _NO.fullmatch(cell(it, column))}
        others = {cell(it, table.path) for it in table.rows.values() if not _NO.fullmatch(cell(it, column))}
        if lines := [denials[path] for path in denials if path in others or table.name(column) == "Confidence"]:
            raise InputError(
                f"{table.file}, line {min(lines)}: {table.name(column)} may say that this row's label does not apply. "
                "Remove such rows, or that column if it means something else."
            )
