"""The options of `prepare`, shared by the command line and the Python API."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.datasets.prepare.pipeline import DEFAULT_MAX_SKIPPED, DEFAULT_SIZES, prepare
from hvdtrain.datasets.prepare.workers import RunTasks
from hvdtrain.datasets.shards.manifest import Manifest
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.column_names import column_list, column_name
from hvdtrain.datasets.sources.layouts import LAYOUTS
from hvdtrain.datasets.sources.opening import Given
from hvdtrain.errors import InputError
from hvdtrain.flags import (
    OneOf,
    at_least,
    bare_switch,
    flag_group,
    flags_of,
    path,
    share,
    whole_numbers,
)
from hvdtrain.strategy.loading import load_table
from hvdtrain.strategy.table import Table

WHITES = (255, 1023, 4095, 16383, 65535)


_flag = flag_group(None)
_source = flag_group("reading the source")


@dataclass(frozen=True)
class SourceOptions:
    train: Path | None = _source(None, path, "PATH", "the training folder, archive or list, in place of SOURCE")
    validation: Path | None = _source(None, path, "PATH", "the validation folder, archive or list")
    layout: str | None = _source(
        None, OneOf(*LAYOUTS), None, "how the source is laid out (default: recognised from the files)"
    )
    label_base: int | None = _source(None, OneOf(0, 1), None, "the stored label of the first class")
    path_column: str | None = _source(
        None, column_name, "COLUMN", "a list file's column of paths, by its heading or its number (from 1)"
    )
    label_column: str | None = _source(None, column_name, "COLUMN", "a list file's column of labels")
    class_columns: Sequence[str] = _source((), column_list, "A,B", "a list file's columns of 0 and 1, one per class")


@dataclass(frozen=True)
class PrepareOptions(SourceOptions):
    unlabelled: Path | None = _source(None, path, "PATH", "a folder or an archive of photos that have no labels")
    sizes: Sequence[int] = _flag(
        DEFAULT_SIZES, whole_numbers, "SIZES", "short-side lengths to write (default: 160,320)", one_of="sizes"
    )
    strategy: str | None = _flag(
        None, str, "TABLE", "write the sizes that this strategy table's data_dir values name", one_of="sizes"
    )
    val_fraction: float = _flag(0, share, "SHARE", "hold out this fraction of each class for validation")
    seed: int = _flag(0, at_least(0), "N", "the seed of the shuffle and the validation split (default: {default})")
    max_skipped: float = _flag(
        DEFAULT_MAX_SKIPPED, share, "SHARE", "the largest unreadable fraction allowed in a split (default: {default})"
    )
    workers: int | None = _flag(
        None, at_least(1), "N", "the number of processes (default: all cores; under mpirun, 1 per rank)"
    )
    white: int | None = _flag(
        None,
        OneOf(*WHITES),
        "LEVEL",
        "the value of white in images of more than 8 bits (default: 255, 4095 or 65535, by the brightest sample)",
    )
    earlier_set: Path | None = _flag(None, path, "DIR", "keep each image in the split it has in this prepared set")
    overwrite: bool = _flag(False, bare_switch, None, "replace a set that was prepared in DEST before")


def prepare_as_asked(
    whole: Path | None, dest: Path, options: PrepareOptions, run_tasks: RunTasks | None = None
) -> Manifest:
    keywords = {name: getattr(options, name) for name in flags_of(PrepareOptions)}
    labelled = whole, keywords.pop("train"), keywords.pop("validation")
    source = given_source(*labelled) if any(labelled) or not options.unlabelled else {}
    if strategy := keywords.pop("strategy"):
        keywords["sizes"] = sizes_for(load_table(strategy))
    return prepare(source, dest, **keywords, run_tasks=run_tasks)


def given_source(whole: Path | None, train: Path | None, validation: Path | None) -> Given:
    splits = {split: path for split, path in ((TRAIN, train), (VALIDATION, validation)) if path}
    if bool(whole) == bool(splits):
        raise InputError("give either one source, or its splits with --train and --validation.")
    return whole or splits


def sizes_for(table: Table) -> list[int]:
    for (folder, _), place in table.sources().items():
        if not folder.isdecimal() or folder != str(int(folder)):
            raise InputError(f"{place}: its data_dir {folder!r} is not a size such as 160. Give --sizes instead.")
    return [int(folder) for folder in table.folders()]
