"""Reads Hugging Face's parquet files, which have an image column of struct<bytes, path> and an integer label column."""

import functools
import io
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from hvdtrain.datasets.files import AbsentFile, File, reading
from hvdtrain.datasets.left_out import LeftOut
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.shards.names import choose_splits, missing_shards
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.finder import Finder
from hvdtrain.datasets.sources.naming import group_by_split, split_in
from hvdtrain.datasets.sources.source import Sample, Source, from_numbers
from hvdtrain.datasets.sources.trees import Tree
from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra

_IMAGE_COLUMNS = ("image", "img", "jpg", "png", "picture")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "cls", "class", "target")
_SMALLEST_IMAGE_BYTES = 64


@dataclass(frozen=True, slots=True)
class _RowGroup:
    file: File
    column: str
    number: int
    first_row: int
    row_bytes: int  # the average size of a row


@dataclass(frozen=True, slots=True)
class _Cell(File):
    group: _RowGroup
    row: int

    def __str__(self) -> str:
        return f"{self.group.file}, row {self.group.first_row + self.row}"

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.read())

    def read(self) -> bytes:
        value = _column(self.group)[self.row].as_py()
        return (value["bytes"] if isinstance(value, dict) else value) or b""

    @property
    def size(self) -> int:
        return self.group.row_bytes

    @property
    def position(self) -> tuple[str, int]:
        return str(self.group.file), self.group.first_row + self.row

    @property
    def container(self) -> File:
        return self.group.file


def read(tree: Tree, label_base: int | None) -> Source | None:
    if not (files := tree.matching(r"(?!metadata\.)[^/]*\.parquet")):
        return None
    require_extra("formats", "pyarrow", f"Reading {next(iter(files.values()))}")
    _column.cache_clear()
    finder = Finder(tree)
    left_out: dict[str, LeftOut] = {}
    splits: dict[str, list[Sample]] = defaultdict(list)
    class_names: Sequence[str] = ()
    chosen = choose_splits(group_by_split(sorted(files)))
    for split, names in chosen.items():
        if len(folders := {posixpath.dirname(name) for name in names}) > 1:
            raise InputError(f"{tree.place}: has {split} files in several folders ({some_of(folders)}). Give one.")
        for error in missing_shards(tree.place, names):
            raise error
        for name in names:
            samples, stated, unused = _read_file(name, files[name], finder, tree.given_columns)
            if unused:
                left_out.setdefault(unused, LeftOut(name, 0, f"these columns are not used: {unused}"))
            if class_names and stated and stated != class_names:
                raise InputError(f"{files[name]}: lists other classes than the files before it. Keep one set a folder.")
            splits[split] += samples
            class_names = class_names or stated
    source = from_numbers("it has .parquet files", splits, class_names, label_base)
    source.left_out.extend(left_out.values())
    return source.having_read(*(files[name] for names in chosen.values() for name in names))


def _read_file(name: str, file: File, finder: Finder, named: ColumnNames) -> tuple[list[Sample], Sequence[str], str]:
    """Returns the file's samples, its class names, and the names of its unused columns."""
    import pyarrow as pa

    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        images = [named.path_column] if named.path_column else _IMAGE_COLUMNS
        labels = [named.label_column] if named.label_column else _LABEL_COLUMNS
        image, label = (next((c for c in known if c in schema.names), None) for known in (images, labels))
        leaves = {column.path: column.logical_type.type for column in parquet.schema}
        if not (image and label and pa.types.is_integer(schema.field(label).type)) or (
            f"{image}.bytes" not in leaves and leaves.get(image) not in ("NONE", "STRING")
        ):
            raise InputError(
                f"{file}: needs a column of images ({', '.join(images)}) and one of integer labels "
                f"({', '.join(labels)}), but has {some_of(f'{c.name}: {c.type}' for c in schema)}. "
                "Name them with --path_column and --label_column."
            )
        path_column = image if leaves.get(image) == "STRING" else f"{image}.path"
        samples: list[Sample] = []
        for number in range(parquet.num_row_groups):
            table = parquet.read_row_group(number, [label, path_column] if path_column in leaves else [label])
            row_bytes = parquet.metadata.row_group(number).total_byte_size // max(1, len(table))
            group = _RowGroup(file, image, number, len(samples), row_bytes)
            may_lack_bytes = path_column == image or _may_have_nulls(parquet, number, f"{image}.bytes")
            for row, values in enumerate(table.to_pylist()):
                path = values.get(image) if path_column == image else (values.get(image) or {}).get("path")
                content: File = _Cell(group, row)
                if path and may_lack_bytes and (path_column == image or not content.read()):
                    found = finder.find(path, posixpath.dirname(name), split_in(name))
                    cause = f"holds no image, only the path {path}, which does not exist"
                    content = found.file if found else AbsentFile(str(content), cause)
                stored = -1 if values[label] is None else values[label]
                samples.append(Sample(path or f"{name}/{len(samples)}", stored, content))
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        class_names = described.get("info", {}).get("features", {}).get(label, {}).get("names") or ()
        return samples, class_names, ", ".join(column for column in schema.names if column not in (image, label))


def _may_have_nulls(parquet: Any, group: int, column: str) -> bool:
    """Returns whether a column may hold nulls, judging by the file's footer so that listing reads no images."""
    stored = parquet.metadata.row_group(group)
    for chunk in map(stored.column, range(stored.num_columns)):
        if chunk.path_in_schema == column:
            if chunk.is_stats_set and chunk.statistics.has_null_count:
                return chunk.statistics.null_count > 0
            return chunk.total_uncompressed_size < _SMALLEST_IMAGE_BYTES * stored.num_rows
    return False


@functools.lru_cache(maxsize=1)
def _column(group: _RowGroup) -> Any:
    with _opened(group.file) as parquet:
        return parquet.read_row_group(group.number, [group.column], use_threads=False).column(0)


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with reading(file), file.open() as stream:
            yield pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"{file}: is not a whole parquet file ({error}). Download it again.") from error
