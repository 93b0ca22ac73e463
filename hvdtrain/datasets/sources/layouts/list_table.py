"""Splits a list file into cells, in the formats that text editors, pandas and spreadsheets write.

The separator and the column of paths are chosen so that as many rows as possible name a file that exists.
"""

import csv
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from hvdtrain.datasets.files import File
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.finder import Found
from hvdtrain.datasets.sources.readings import FlagDoubt
from hvdtrain.datasets.sources.trees import has_image_suffix
from hvdtrain.errors import InputError

LABEL_TITLES = ("label", "labels", "class", "classes")
MISSING = re.compile(r"-\d[\d.,]*|nan|NaN|NAN|NA|<NA>|[Nn]/[Aa]|null|NULL|\\N|#N/A|#[A-Z/0]+[!?]")
YES = re.compile(r"1(?:[.,]0*)?(?:e[-+]?0+)?|true|yes", re.IGNORECASE)
FLAG = re.compile(rf"{YES.pattern}|0(?:[.,]0*)?(?:e[-+]?0+)?|false|no|", re.IGNORECASE)
_WHOLE_LINE = "\n"
_FIRST_GAP = "first gap"
_LAST_GAP = "last gap"
_DELIMITERS = ("\t", ";", ",", "|")
_PROBED_LINES = 200
_RULE_OR_TOTAL = re.compile(r"[-=]*$|(total|sum|count)\b", re.IGNORECASE)

Lookup = Callable[[str], Found | None]


class NoImageList(InputError):
    """The file is not a usable list of images, and may be about something else."""


def cell(cells: Sequence[str], column: int) -> str:
    """Returns a cell, or "" past the row's end. Rows are not padded, because one long row would enlarge them all."""
    return cells[column] if column < len(cells) else ""


@dataclass(frozen=True)
class Table:
    file: File
    heading: list[str]
    rows: dict[int, list[str]]  # keyed by line number
    path: int

    @functools.cached_property
    def values(self) -> dict[int, Counter[str]]:
        """Returns how often each value occurs in each column, ignoring empty cells and the column of paths."""
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        for cells in self.rows.values():
            for column, value in enumerate(cells):
                if value and column != self.path:
                    counts[column][value] += 1
        return dict(sorted(counts.items()))

    @functools.cached_property
    def _by_title(self) -> dict[str, int]:
        uses = Counter(self.heading)
        return {title: column for column, title in enumerate(self.heading) if title and uses[title] == 1}

    def name(self, column: int) -> str:
        """Returns the column's name for command-line flags: its heading if that is unique, or else its number."""
        return title if (title := cell(self.heading, column)) in self._by_title else str(column + 1)

    def column(self, name: str) -> int:
        if name in self._by_title:
            return self._by_title[name]
        if re.fullmatch(r"[1-9][0-9]{0,6}", name) and int(name) <= max(map(len, [self.heading, *self.rows.values()])):
            return int(name) - 1
        titles = f"Its headings are {some_of(self.heading, 20)}" if self.heading else "It has no heading"
        raise NoImageList(f"{self.file}: has no one column {name!r}. {titles}; columns also have numbers, from 1.")


def read_table(file: File, find: Lookup, names: ColumnNames, multi_label: bool) -> tuple[Table, list[int]]:
    """Returns the table, and the numbers of the lines below the heading that name no image, such as totals."""
    lines = file.text().rstrip().split("\n")
    filled = [line for line in lines if line.strip()]
    found: dict[tuple[str, int], set[str]] = defaultdict(set)
    for separator in (*_DELIMITERS, *([_FIRST_GAP] if multi_label else [_LAST_GAP, _WHOLE_LINE])):
        for line in filled[:: len(filled) // _PROBED_LINES + 1]:
            if sum(map(bool, cells := _cells(line, separator))) > 1 or separator == _WHOLE_LINE:
                for column in (column for column, value in enumerate(cells) if find(value)):
                    found[separator, column].add(cells[column])
    if not found:
        example = f"Line {len(lines)} is {lines[-1][:80]!r}" if lines[-1] else "It is empty"
        raise NoImageList(
            f"{file}: has no line with the path of an existing image and a label. {example}. Put the list beside "
            "the images."
        )
    # A numeric label may happen to match an image's name, so plain numbers count for less.
    scores = {form: sum(1 if value.isdecimal() else 3 for value in values) for form, values in found.items()}
    separator, best = max(scores, key=scores.__getitem__)
    rows = _rows(lines, separator)
    table, others = _sort_lines(file, rows, best, find)

    def is_paths(column: int) -> bool:
        title = cell(table.heading, column)
        is_index = bool(table.heading) and title in ("", "index", "Unnamed: 0")  # the index column that pandas saves
        return not is_index and title.lower() not in LABEL_TITLES and table.name(column) != names.label_column

    fitting = {c: score for (mark, c), score in scores.items() if mark == separator and is_paths(c)} or {best: 1}
    least = 0.9 * max(fitting.values())
    probed = list(table.rows.values())[:_PROBED_LINES]
    rivals = {tuple(find(cell(row, c)) for row in probed): c for c in sorted(fitting)[::-1] if fitting[c] >= least}
    if len(rivals) > 1 and not names.path_column:
        commands = [ColumnNames(table.name(column)).flags() for column in sorted(rivals.values())]
        raise FlagDoubt(f"{file}: several columns could hold the paths.", commands)
    path = table.column(names.path_column) if names.path_column else min(rivals.values())
    return (table, others) if path == best else _sort_lines(file, rows, path, find)


def _sort_lines(file: File, rows: dict[int, list[str]], path: int, find: Lookup) -> tuple[Table, list[int]]:
    if not (present := {number for number, cells in rows.items() if find(cell(cells, path))}):
        raise InputError(f"{file}: column {path + 1} names no image that exists. Is a quotation mark open?")
    first = min(present)
    bare_ids = not has_image_suffix(rows[first][path])

    def may_head(cells: list[str]) -> bool:
        if has_image_suffix(cell(cells, path)) or (bare_ids and len(cells) == 2 and cells[1].isdecimal()):
            return False  # this is a data row whose image is missing
        is_wide = len(cells) >= max(2, len(rows[first])) and not cells[0].startswith("#")
        return is_wide or any(title.lower() in LABEL_TITLES for title in cells)

    # Titles, ruled lines and lines of units have fewer distinct cells than the heading has.
    above = [number for number in rows if number < first and may_head(rows[number])]
    top = max(above, key=lambda n: (len({*rows[n], ""}), any(it.lower() in LABEL_TITLES for it in rows[n])), default=0)
    heading = rows.get(top, [])
    data = {}
    others = []
    for number, cells in rows.items():
        if number not in present and (cells == heading or cells[0].startswith("#")):
            continue
        is_id = bare_ids and number > (top or first) and not _RULE_OR_TOTAL.match(cell(cells, path))
        if number in present or has_image_suffix(cell(cells, path)) or (is_id and len(cells) >= len(rows[first][:2])):
            data[number] = cells
        elif number > (top or first):
            others.append(number)
    return Table(file, heading, data, path), others


def _rows(lines: list[str], separator: str) -> dict[int, list[str]]:
    """Returns the non-empty rows, keyed by the number of each row's last line."""
    if separator in _DELIMITERS:
        # A quoted cell may span lines. If a stray quote would consume the rest of the file, each line is parsed on its
        # own instead.
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            return {reader.line_num: cells for row in reader if (cells := _trimmed(row))}  # noqa: B035
    return {number: cells for number, line in enumerate(lines, 1) if line and (cells := _cells(line, separator))}


def _cells(line: str, separator: str) -> list[str]:
    if separator in _DELIMITERS:
        with suppress(csv.Error):
            return _trimmed(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        return []
    parts = line.strip().rsplit(None, 1) if separator == _LAST_GAP else [line]  # paths may have spaces
    if separator == _FIRST_GAP:  # split at the first whitespace after the image's extension
        words = re.split(r"(\s+)", line.strip())
        end = next((place for place, word in enumerate(words) if has_image_suffix(word.strip('"'))), 0) + 1
        parts = ["".join(words[:end]), "".join(words[end:])]
    return _trimmed([part.strip().strip('"') for part in parts])


def _trimmed(cells: list[str]) -> list[str]:
    cells = [value.strip() for value in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
