"""Describe a source or a prepared data set: its layout, counts, classes and imbalance. PATH is never changed."""

import argparse
from dataclasses import asdict, dataclass
from pathlib import Path

from hvdtrain.cli import flags
from hvdtrain.cli.commands.prepare import offering_commands
from hvdtrain.cli.output import print_json, print_table
from hvdtrain.datasets import inspection
from hvdtrain.datasets.census import Census
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.prepare.settings import SourceOptions, given_source
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.opening import Given, open_source
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.flags import OneOf, bare_switch, flag_group, path
from hvdtrain.strategy.table import DEFAULT_TABLE
from hvdtrain.terminal import say, warn

Samples = list[tuple[str, int]]


_flag = flag_group(None)


def _split(word: str) -> str | int:
    return OneOf(TRAIN, VALIDATION)(VALIDATION if word == "val" else word)


@dataclass(frozen=True)
class InspectOptions(SourceOptions, flags.JsonOption):
    verify: bool = _flag(False, bare_switch, None, "read every record and image, and report each problem")
    list: str | None = _flag(None, _split, "{train,validation}", "list a split's names and labels")
    preview: Path | None = _flag(None, Path, "OUT.png", "write an image of augmented samples from each phase")
    strategy: str = _flag(DEFAULT_TABLE, str, "TABLE", "the table to preview (default: {default})")
    path: Path | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=path, nargs="?", metavar="PATH", help="a source, a prepared data set or a folder of records"
    )
    flags.add_flags(parser, InspectOptions)


def run(typed: argparse.Namespace) -> int:
    args = flags.options_from(typed, InspectOptions)
    given = given_source(args.path, args.train, args.validation)
    with offering_commands("inspect", args):
        census, samples = _inspect_shards(args) or _inspect_source(given, args)
    if args.preview:
        _preview(args)
    for note in census.notes:
        warn(note)
    if args.json:
        print_json(_document(census, samples, args.verify))
    elif args.list:
        print_table(("name", "label", "class"), ((name, *_label_cells(census, label)) for name, label in samples))
    else:
        print("\n".join(census.lines() + (["verified: every image was read, with no fault"] if args.verify else [])))
    return EXIT_DONE


def _inspect_shards(args: InspectOptions) -> tuple[Census, Samples] | None:
    if args.layout or any(_columns(args)) or not args.path or not (folders := inspection.find_shard_folders(args.path)):
        return None
    if args.verify:
        _refuse(inspection.verify_shards(folders), args)
    census = inspection.census_of_shards(folders, args.label_base)
    return census, inspection.list_records(folders[0], args.list, args.label_base) if args.list else []


def _inspect_source(given: Given, args: InspectOptions) -> tuple[Census, Samples]:
    place = args.path or args.train or args.validation
    if args.preview:
        raise InputError(f"{place}: --preview shows what training reads. Run `hvdtrain prepare`, and give its DEST.")
    source = open_source(given, args.layout, args.label_base, _columns(args))
    if args.list and args.list not in source.splits:
        raise InputError(f"{place}: has no {args.list!r} split, only {some_of(source.splits)}.")
    faults, digests = inspection.verify_source(source) if args.verify else ([], None)
    _refuse(faults, args)
    samples = [(sample.name, sample.label) for sample in source.splits.get(args.list or "", [])]
    return inspection.census_of_source(source, digests), samples


def _columns(args: InspectOptions) -> ColumnNames:
    return ColumnNames(args.path_column, args.label_column, args.class_columns or ())


def _refuse(faults: list[str], args: InspectOptions) -> None:
    if not faults:
        return
    if args.json:
        print_json({"verified": False, "faults": faults})
    raise InputError(faults[0] if len(faults) == 1 else "\n".join([f"{len(faults):,} faults:", *faults]))


def _preview(args: InspectOptions) -> None:
    from hvdtrain.input.preview import write_contact_sheet
    from hvdtrain.strategy.loading import load_table

    assert args.path and args.preview
    write_contact_sheet(load_table(args.strategy), args.path, args.preview, args.label_base)
    say(f"Wrote {args.preview}")


def _document(census: Census, samples: Samples, verified: bool) -> dict[str, object]:
    return {
        "layout": census.layout,
        "classes": len(census.class_names),
        "splits": census.counts,
        "multi_label": census.label_sets is not None,
        "reason": census.reason,
        "class_names": list(census.class_names),
        "per_class": {split: counts.tolist() for split, counts in census.per_class.items()},
        "imbalance": {split: census.imbalance(split) for split in census.per_class},
        "warnings": census.notes,
        "left_out": list(map(asdict, census.left_out)),
        **({"verified": True} if verified else {}),
        **({"samples": [_listed(census, *sample) for sample in samples]} if samples else {}),
    }


def _listed(census: Census, name: str, label: int) -> dict[str, object]:
    return {"name": name, **({"label": label} if census.label_sets is None else {"labels": census.classes_of(label)})}


def _label_cells(census: Census, label: int) -> tuple[str, str]:
    own = census.classes_of(label)
    return " ".join(map(str, own)), "; ".join(census.class_names[it] for it in own)
