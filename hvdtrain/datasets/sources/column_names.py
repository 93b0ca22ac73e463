"""The columns of a list file that the user has named, each by its heading or by its number, counted from 1."""

import csv
import io
from collections.abc import Sequence
from typing import NamedTuple

from hvdtrain.flags import BadValue


class ColumnNames(NamedTuple):
    path_column: str | None = None
    label_column: str | None = None
    class_columns: Sequence[str] = ()

    def flags(self) -> tuple[str, ...]:
        """Returns these column names as command-line arguments."""
        csv.writer(classes := io.StringIO()).writerow(self.class_columns)
        words: list[str] = []
        for name, value in zip(self._fields, (*self[:2], classes.getvalue().rstrip("\r\n")), strict=True):
            if value:
                words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
        return tuple(words)


UNNAMED = ColumnNames()


def column_name(value: object) -> str:
    if not (name := str(value).strip()):
        raise BadValue("a column's heading, or its number from 1", value)
    return name


def column_list(value: object) -> list[str]:
    """Returns the column names in a list, or in a line of CSV such as `cat,"dog, wild"`."""
    parts = value if isinstance(value, list | tuple) else next(csv.reader([" ".join(str(value).splitlines())]))
    if len(parts) < 2:
        raise BadValue("two columns or more, as in cat,dog", value)
    return list(map(column_name, parts))
