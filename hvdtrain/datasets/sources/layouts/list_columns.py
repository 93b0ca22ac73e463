"""Chooses the columns of a list file that hold its labels and its split.

The user's flags take priority, then a heading that is exactly `label` or `class`, and then the columns' contents. A
heading that only resembles those words is not used as evidence, because any word may be the name of a class.
"""

import re
from collections import Counter

from hvdtrain.datasets.label_sets import LAYOUT
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.layouts.list_table import FLAG, LABEL_TITLES, MISSING, YES, Table, cell
from hvdtrain.datasets.sources.naming import split_kind, split_named
from hvdtrain.datasets.sources.readings import FlagDoubt
from hvdtrain.errors import InputError

SPLIT_FLAG = re.compile(r"is[_ ]?(valid|validation|val|test|train|training)(?:_img)?", re.IGNORECASE)  # fastai, CUB
_LABEL_STUDIO = {"annotation_id", "annotator", "created_at", "updated_at", "lead_time", "id"}


def label_columns(table: Table, names: ColumnNames, multi_label: bool) -> set[int]:
    name = names.label_column
    if not name and (names.class_columns or table.heading or not multi_label):
        return set(map(table.column, names.class_columns))
    # A row may have one cell per label. Those cells may have no heading, have headings such as label1 and label2, or
    # start under the last heading and continue past it.
    if not name:
        filled = {c for c in table.values if not (_is_split(table, c) and table.values[c].total() == len(table.rows))}
        return {column for column in filled if column > table.path} or filled
    if multi_label and name in map(_stem, table.heading):
        return {column for column, title in enumerate(table.heading) if name in (title, _stem(title))}
    first = table.column(name)
    return {first, *(column for column in table.values if multi_label and column > first == len(table.heading) - 1)}


def recognise(table: Table, multi_label: bool) -> ColumnNames:
    """Returns the names of the columns that hold the labels. Raises FlagDoubt if the choice would be a guess."""
    if multi_label and not table.heading:
        return ColumnNames()
    ignored = _LABEL_STUDIO if {"annotation_id", "annotator"} <= set(table.heading) else set()
    columns = [c for c in table.values if not table.heading or cell(table.heading, c) not in {"", *ignored}]
    names = {c: (multi_label and _stem(cell(table.heading, c))) or table.name(c) for c in columns}
    flags = {column for column in columns if _are_flags(table.values[column])}
    marks = (sum(c in flags and bool(YES.fullmatch(it)) for c, it in enumerate(row)) for row in table.rows.values())
    is_one_hot = len(flags) > 1 and all(count == 1 for count in marks)
    # Columns of 0 and 1 may each stand for a class. Such a column named is_train gives the split, unless it is a class
    # like is_bus.
    no_splits = {column for column in flags if is_one_hot or not _is_split(table, column)}
    groups = [sorted(it) for it in (no_splits, flags if multi_label else no_splits) if len(it) > 1]
    titled = [c for c in columns if {names[c].lower(), cell(table.heading, c).lower()} & set(LABEL_TITLES)]
    if not flags.issuperset(titled):
        groups = []
    elif groups and (multi_label or (is_one_hot and len(flags) > 2)):  # here `label` is the name of a class
        titled = []
    others = [column for column in columns if not (groups and column in flags) and not _is_split(table, column)]
    fitting = titled or [column for column in others if _may_be_labels(table.values[column], multi_label)]
    if groups and fitting and not (titled or is_one_hot or multi_label):
        fitting += groups[0]
    readings = [ColumnNames(label_column=names[column]) for column in fitting or ([] if groups else others)]
    readings += [ColumnNames(class_columns=tuple(map(table.name, group))) for group in groups]
    if len(set(readings)) > 1:
        several = () if is_one_hot else ("--layout", LAYOUT)
        commands = [(*it.flags(), *(several if it.class_columns else ())) for it in readings]
        raise FlagDoubt(f"{table.file}: several columns could hold the labels.", commands)
    return readings[0] if readings else ColumnNames()


def split_column(table: Table, unused: list[int]) -> int | None:
    titled = [column for column in unused if cell(table.heading, column).lower() == "split"]
    kinds = {column: {split_kind(split_named(it)) for it in table.values[column]} - {None} for column in unused}
    found = titled or [column for column in unused if _is_split(table, column) or len(kinds[column]) > 1]
    if len(found) > 1:
        names = some_of(map(table.name, found))
        raise InputError(f"{table.file}: several columns could hold the split ({names}). Remove all but one.")
    return found[0] if found else None


def _is_split(table: Table, column: int) -> bool:
    title = cell(table.heading, column)
    if all(map(FLAG.fullmatch, table.values[column])):
        return SPLIT_FLAG.fullmatch(title) is not None
    return title.lower() == "split" or all(map(split_named, table.values[column]))


def _are_flags(counts: Counter[str]) -> bool:
    """Returns whether a column holds yes/no flags such as 0 and 1.

    A few other values are tolerated here. They cause an error when their rows are read.
    """
    odd = [value for value in counts if not FLAG.fullmatch(value)]
    are_few = 4 * sum(counts[value] for value in odd) <= counts.total() and not any(map(str.isdecimal, odd))
    return are_few or (len(odd) < len(counts) and all(map(MISSING.fullmatch, odd)))


def _may_be_labels(counts: Counter[str], multi_label: bool) -> bool:
    """Returns whether a column may hold labels, which rules out constant columns and IDs.

    Measurements and sets of labels may also differ in every row, but they are not treated as IDs.
    """
    are_no_ids = any(re.fullmatch(r"-?\d*[.,]\d+", it) or (multi_label and not it.isdecimal()) for it in counts)
    return len(counts) > 1 and (are_no_ids or counts.total() > len(counts))


def _stem(title: str) -> str:
    return title.rstrip("0123456789").rstrip(" _") if title[-1:].isdigit() else ""
