"""What `prepare` is asked for, as the command line and the Python API both read it."""

from pathlib import Path

from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.column_names import column_list, column_name
from hvdtrain.datasets.sources.layouts import LAYOUTS
from hvdtrain.datasets.sources.opening import Given
from hvdtrain.errors import InputError
from hvdtrain.flags import BadValue, Converter, OneOf, at_least, path, switch, whole_numbers
from hvdtrain.strategy.table import Table

WHITES = (255, 1023, 4095, 16383, 65535)


def _share(value: object) -> float:
    if (share := at_least(0.0)(value)) > 1:
        raise BadValue("a share from 0 to 1, such as 0.05", value)
    return share


CONVERTERS: dict[str, Converter] = {
    "sizes": whole_numbers,
    "val_fraction": _share,
    "seed": at_least(0),
    "max_skipped": _share,
    "workers": at_least(1),
    "overwrite": switch,
    "layout": OneOf(*LAYOUTS),
    "label_base": OneOf(0, 1),
    "path_column": column_name,
    "label_column": column_name,
    "class_columns": column_list,
    "white": OneOf(*WHITES),
    "earlier_set": path,
}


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
