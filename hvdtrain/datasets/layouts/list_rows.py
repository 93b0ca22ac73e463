"""Reads a list of paths and labels as editors, pandas and spreadsheets save it.

The separator and the column of paths are those with which the most rows name a file that exists.
"""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from hvdtrain.datasets.files import AbsentFile, File
from hvdtrain.datasets.shard_names import split_word
from hvdtrain.datasets.trees import has_image_suffix
from hvdtrain.errors import InputError

_SEPARATORS = ("\t", ";", ",", "|", " ")
_PROBED_LINES = 200
_LABEL_HEADINGS = (r"label", r"class|category|target", r"(label|class|category|target)\w*|\w*(label|class)|wnid|synset")
_SPLIT_HEADINGS = (r"split|set|subset|partition",)

Find = Callable[[str], File | None]


class Row(NamedTuple):
    path: str
    label: str
    split: str | None
    file: File
    listed_in: File
    line: int

    @property
    def place(self) -> str:
        return f"{self.listed_in}, line {self.line}"


def read_rows(file: File, find: Find, required: bool, notes: list[str]) -> list[Row]:
    """A file that is no such list is an error if `required`, and otherwise has no rows."""
    lines = [(number, line) for number, line in enumerate(file.text().split("\n"), 1) if line.strip()]
    probe = [line for _, line in lines[:: len(lines) // _PROBED_LINES + 1]]
    hits = Counter(
        (separator, column)
        for separator in _SEPARATORS
        for line in probe
        if sum(map(bool, cells := _cells(line, separator))) > 1
        for column, cell in enumerate(cells)
        if cell and find(cell)
        for _ in range(1 if cell.isdecimal() else 2)  # a label or row number may also be the name of an image
    )
    if not hits:
        if not required:
            return []
        example = f" Line {lines[-1][0]} is {lines[-1][1][:80]!r}." if lines else ""
        raise InputError(
            f"{file}: has no line with the path of an existing image and a label.{example} Put the list beside "
            "the images, or give --layout class-folders if it is not meant."
        )
    separator, path_column = max(hits, key=hits.__getitem__)
    table = [(number, cells) for number, line in lines if any(cells := _cells(line, separator))]
    width = max(len(cells) for _, cells in table)
    table = [(number, cells + [""] * (width - len(cells))) for number, cells in table]

    def is_data(cells: list[str]) -> bool:
        path = cells[path_column]
        return bool(path and (find(path) or (has_image_suffix(path) and not cells[0].startswith("#"))))

    first = next(position for position, (_, cells) in enumerate(table) if is_data(cells))
    above = [cells for _, cells in table[:first]]
    heading = next((cells for cells in reversed(above) if _column(cells, _LABEL_HEADINGS) is not None), [])
    body = [(number, cells) for number, cells in table[first:] if cells != heading]
    data = [(number, cells) for number, cells in body if is_data(cells)]
    if others := [number for number, cells in body if not is_data(cells) and not cells[0].startswith("#")]:
        notes.append(f"{file}: {len(others):,} lines, from line {others[0]}, name no image and are left out.")
    split_column = _column(heading, _SPLIT_HEADINGS)
    label_column = _label_column(file, heading, [cells for _, cells in data], {path_column, split_column})

    rows = []
    for number, cells in data:
        path, label = cells[path_column], unicodedata.normalize("NFC", cells[label_column])
        split = None if split_column is None else split_word(cells[split_column])
        if split_column is not None and not split:
            raise InputError(f"{file}, line {number}: the split {cells[split_column]!r} is not train, val or test.")
        if not label and split != "test":
            raise InputError(f"{file}, line {number}: {path} has no label. Add one, or remove the line.")
        if label:
            image = find(path) or AbsentFile(f"{file}, line {number}", f"{path} does not exist")
            rows.append(Row(path, label, split, image, file, number))
    return rows


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":  # only the last gap separates, as paths may have spaces
        return [cell.strip('"') for cell in line.strip().rsplit(None, 1)]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def _column(heading: list[str], patterns: tuple[str, ...]) -> int | None:
    words = [re.sub(r"[\W_]+", "", cell.lower()) for cell in heading]
    return next((column for p in patterns for column, word in enumerate(words) if re.fullmatch(p, word)), None)


def _label_column(file: File, heading: list[str], data: list[list[str]], taken: set[int | None]) -> int:
    if (column := _column(heading, _LABEL_HEADINGS)) not in {None, *taken}:
        return column or 0
    filled = [c for c in range(len(data[0])) if c not in taken and any(cells[c] for cells in data)]
    if len(filled) != 1:
        raise InputError(f"{file}: several columns could hold the labels. Add a first line that calls one `label`.")
    return filled[0]
