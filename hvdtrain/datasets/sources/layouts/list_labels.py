"""Converts the rows of list files into a source. The labels may be numbers, names, or the images' folders."""

import posixpath
import re
from collections.abc import Mapping, Sequence

from hvdtrain.datasets.files import AbsentFile, File
from hvdtrain.datasets.sources.class_names import class_key
from hvdtrain.datasets.sources.layouts.list_label_sets import split_labels
from hvdtrain.datasets.sources.layouts.list_rows import Row
from hvdtrain.datasets.sources.layouts.list_table import MISSING
from hvdtrain.datasets.sources.several_labels import gather_labels
from hvdtrain.datasets.sources.source import Sample, Source, from_class_names, from_numbers
from hvdtrain.errors import InputError

_NUMBER = re.compile(r"[-+]?(?=[.,]*\d)[\d.,]+(?:e[-+]?\d+)?", re.IGNORECASE)
# Spreadsheets and NumPy write 3 as 3.0, 3,00 or 3.000e+00. Exactly three digits after the point or comma, with no
# exponent, are not accepted, because the mark may be a thousands separator.
_WHOLE_NUMBER = re.compile(r"[-+]?\d{1,15}(?:[.,]0{0,2}|\.0{4,}|(?:[.,]\d+)?e[-+]?\d{1,2})?", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"(\d{1,7})[.:,;]?[\s,;]\s*+(.+)|(\d{1,7})[:,;](.+)")
_SEVERAL_FIX = "If an image may have several labels, give --layout multi-label."


def to_source(reason: str, splits: Mapping[str, list[Row]], class_list: File | None, label_base: int | None) -> Source:
    rows = [row for group in splits.values() for row in group]
    if not any(row.labels for row in rows):
        return _from_folders(reason, splits)
    first: dict[File, Row] = {}
    for row in rows:
        if not row.labels:
            raise InputError(f"{row.place}: {row.path} has no label. Add one, or remove the line.")
        if len(row.labels) > 1 or row.label.startswith(('{"', '[{"', '["', "['")):
            raise InputError(f"{row.place}: marks several classes ({row.label[:80]}). {_SEVERAL_FIX}")
        earlier = first.setdefault(row.found.file, row)
        if earlier.label != row.label and class_key(earlier.label) != class_key(row.label):
            raise InputError(
                f"{row.place}: gives {row.path} the label {row.label}, but {earlier.place} gave it {earlier.label}. "
                f"Remove one of them. {_SEVERAL_FIX}"
            )
    return _labelled(reason, splits, class_list, label_base)


def to_multi_label_source(
    reason: str, splits: Mapping[str, list[Row]], class_list: File | None, label_base: int | None
) -> Source:
    splits, how = split_labels(splits)
    rows = [row for group in splits.values() for row in group]
    if not any(row.labels for row in rows):
        raise InputError(f"{rows[0].listed_in}: gives no image a label.")
    each = {split: [r._replace(labels=(it,)) for r in group for it in r.labels] for split, group in splits.items()}
    images = {split: [(row.path, row.found.file) for row in group] for split, group in splits.items()}
    return gather_labels(_labelled(reason + how, each, class_list, label_base), images, rows[0].listed_in)


def _labelled(reason: str, splits: Mapping[str, list[Row]], class_list: File | None, label_base: int | None) -> Source:
    rows = [row for group in splits.values() for row in group]
    labels = {row.label: row for row in reversed(rows)}
    names, first_number = _class_names(class_list) if class_list else ([], None)
    # A few words among numeric labels are mistakes, not classes. Class columns with headings such as 10, 20 and 50 are
    # treated as named classes.
    are_numbers = 2 * sum(_NUMBER.fullmatch(row.label) is not None for row in rows) >= len(rows)
    width = max(row.class_columns for row in rows)
    if not are_numbers or (width and not labels.keys() <= set(map(str, range(width)))):
        for label, row in labels.items():
            if len(label) > 1000:
                raise InputError(f"{row.place}: a label has over 1,000 characters. Is a quotation mark open?")
            if MISSING.fullmatch(label) and not row.class_columns and label not in names:
                fix = "Add one, or remove the line. If it is a class, name it in a classes.txt beside the list."
                raise InputError(f"{row.place}: the label {label} stands for no label. {fix}")
        named = {split: [(row.path, row.label, row.found.file) for row in group] for split, group in splits.items()}
        return from_class_names(reason, named, labels)
    numbered = {split: [Sample(r.path, _number(r), r.found.file) for r in group] for split, group in splits.items()}
    numbers = {sample.label for samples in numbered.values() for sample in samples}
    if numbers == {-1, 1}:
        raise InputError(f"{rows[0].listed_in}: has the labels 1 and -1, which means none. Write 0 for that class.")
    label_base = first_number if label_base is None and 0 not in numbers and not width else label_base
    return from_numbers(reason, numbered, names, label_base).having_read(class_list)


def folder_of(row: Row) -> str:
    return posixpath.dirname(row.found.name)


def _from_folders(reason: str, splits: Mapping[str, list[Row]]) -> Source:
    present = [{folder_of(r) for r in rows if not isinstance(r.found.file, AbsentFile)} for rows in splits.values()]
    # If folder names repeat, as in church/indoor and garage/indoor, the whole path is the class name.
    names_repeat = any(len(set(map(posixpath.basename, folders))) < len(folders) for folders in present)
    folders = {folder_of(row) for rows in splits.values() for row in rows}
    classes = {folder: folder if names_repeat else posixpath.basename(folder) for folder in folders}
    for rows in splits.values():
        if loose := next((row for row in rows if not folder_of(row) or len(classes) == 1), None):
            raise InputError(f"{loose.place}: {loose.path} has no label, and lies in no class folder. Add a label.")
    named = {split: [(r.path, classes[folder_of(r)], r.found.file) for r in rows] for split, rows in splits.items()}
    return from_class_names(f"{reason}, whose folders are the classes", named, classes.values())


def _class_names(class_list: File) -> tuple[Sequence[str], int | None]:
    """Returns the class names in a file, and the first class's number if each line starts with a class number."""
    lines = [line for line in map(str.strip, class_list.text().split("\n")) if line]
    matches = filter(None, map(_NUMBERED_NAME.fullmatch, lines))
    by_number = {int(match[1] or match[3]): match[2] or match[4] for match in matches}
    first = min(by_number, default=0)
    # Lines such as `1 euro` and `2 euro` are whole names, because the text after the number is always the same.
    if first <= 1 and sorted(by_number) == list(range(first, first + len(lines))) and len(set(by_number.values())) > 1:
        return [by_number[number] for number in sorted(by_number)], first
    return lines, None


def _number(row: Row) -> int:
    if _WHOLE_NUMBER.fullmatch(row.label) and (value := float(row.label.replace(",", "."))).is_integer() and value > -2:
        return int(value)
    fix = "Regression is not supported: sort the values into classes" if _NUMBER.fullmatch(row.label) else "Correct it"
    raise InputError(f"{row.place}: the label {row.label[:80]!r} is not a whole number of at least 0. {fix}.")
