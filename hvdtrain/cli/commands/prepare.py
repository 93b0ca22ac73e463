"""Turn a data set into shuffled training shards, in a folder for each size.

SOURCE is a folder or an archive in any known layout, and is never changed. In its place, --train and --validation
name each split outright. After an interruption, the same command continues. Under mpirun, the ranks share the work.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hvdtrain.cli.output import print_json
from hvdtrain.cluster.environment import launched_size
from hvdtrain.cluster.sharing import share_work
from hvdtrain.datasets.left_out import left_out_lines
from hvdtrain.datasets.prepare.pipeline import DEFAULT_MAX_SKIPPED, DEFAULT_SIZES, prepare
from hvdtrain.datasets.prepare.settings import CONVERTERS, given_source, sizes_for
from hvdtrain.datasets.prepare.workers import RunTasks, local_workers
from hvdtrain.datasets.shards.manifest import MANIFEST_NAME
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.layouts import LAYOUTS
from hvdtrain.datasets.sources.readings import Doubt
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.flags import path
from hvdtrain.strategy.loading import load_table

_SET_BY_A_READING = ("source", "path", "dest", "layout", TRAIN, VALIDATION, *ColumnNames._fields)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=path,
        metavar="[SOURCE]",
        help="a folder or an archive; leave it out with --train or --validation",
    )
    # Not nargs="?" for SOURCE, with which argparse would refuse a flag between the two. `run` shifts a lone word.
    parser.add_argument("dest", type=path, metavar="DEST", help="a folder, s3:// or gs://").required = False
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--sizes", type=CONVERTERS["sizes"], default=DEFAULT_SIZES, help="short sides (default: 160,320)"
    )
    sizes.add_argument("--strategy", metavar="TABLE", help="make the sizes that this table's data_dir folders name")
    parser.add_argument(
        "--val_fraction", type=CONVERTERS["val_fraction"], default=0, help="cut this share of each class for validation"
    )
    parser.add_argument("--seed", type=CONVERTERS["seed"], default=0, help="for the shuffle and the cut (default: 0)")
    parser.add_argument(
        "--max_skipped",
        type=CONVERTERS["max_skipped"],
        default=DEFAULT_MAX_SKIPPED,
        metavar="SHARE",
        help="fail when more of a split is unreadable (default: %(default)s)",
    )
    parser.add_argument(
        "--workers", type=CONVERTERS["workers"], help="processes (default: all cores; under mpirun, 1 a rank)"
    )
    parser.add_argument(
        "--white",
        type=CONVERTERS["white"],
        metavar="LEVEL",
        help="in images of more than 8 bits (default: 255, 4095 or 65535, by the set's brightest sample)",
    )
    parser.add_argument(
        "--earlier_set", type=path, metavar="DIR", help="a prepared set whose images keep their side of the cut"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a set that was prepared in DEST before")
    add_source_arguments(parser)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    for split in TRAIN, VALIDATION:
        parser.add_argument(f"--{split}", type=Path, metavar="PATH", help=f"the {split} folder, archive or list")
    parser.add_argument("--layout", choices=list(LAYOUTS), metavar="NAME", help="%(choices)s (default: recognised)")
    parser.add_argument("--label_base", type=int, choices=(0, 1), help="the stored label of the first class")
    for name, metavar, meaning in (
        ("path_column", "COLUMN", "a list's column of paths: its heading, or its number from 1"),
        ("label_column", "COLUMN", "likewise its column of labels"),
        ("class_columns", "A,B", "or its columns of 0 and 1, one for each class"),
    ):
        parser.add_argument(f"--{name}", type=CONVERTERS[name], metavar=metavar, help=meaning)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


@contextmanager
def offering_commands(
    command: str, args: argparse.Namespace, declare: Callable[[argparse.ArgumentParser], None], *places: Path
) -> Iterator[None]:
    """Completes each reading of a doubtful source with the rest of what the user typed."""
    try:
        yield
    except Doubt as doubt:
        declare(parser := argparse.ArgumentParser())
        words = list(map(str, places))
        for name, value in vars(args).items():
            if name not in _SET_BY_A_READING and value != parser.get_default(name):
                text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
                words += [f"--{name}"] if value is True else [f"--{name}", text]
        raise InputError(doubt.with_commands(command, words)) from doubt


def run(args: argparse.Namespace) -> int:
    if not args.dest:
        if not (args.train or args.validation):
            raise InputError("the following arguments are required: DEST. See `hvdtrain prepare --help`.")
        args.source, args.dest = None, args.source
    if launched_size() == 1:
        _prepare(args, None)
    else:
        with local_workers(args.workers or 1) as run_here:
            share_work(lambda run_everywhere: _prepare(args, run_everywhere), run_here)
    return EXIT_DONE


def _prepare(args: argparse.Namespace, run_tasks: RunTasks | None) -> None:
    with offering_commands("prepare", args, add_arguments, args.dest):
        manifest = prepare(
            given_source(args.source, args.train, args.validation),
            args.dest,
            sizes_for(load_table(args.strategy)) if args.strategy else args.sizes,
            seed=args.seed,
            val_fraction=args.val_fraction,
            max_skipped=args.max_skipped,
            layout=args.layout,
            label_base=args.label_base,
            path_column=args.path_column,
            label_column=args.label_column,
            class_columns=args.class_columns or (),
            white=args.white,
            earlier_set=args.earlier_set,
            overwrite=args.overwrite,
            workers=args.workers,
            run_tasks=run_tasks,
        )
    if args.json:
        print_json(manifest.document())
        return
    counts = " and ".join(f"{count:,} {split}" for split, count in manifest.splits.items())
    print(f"{args.dest}: {counts} images in {', '.join(f'{size}/' for size in manifest.sizes)}")
    for line in left_out_lines(manifest.left_out):
        print(line)
    if manifest.skipped:
        print(f"Skipped as unreadable: {len(manifest.skipped):,}, listed in {args.dest / MANIFEST_NAME}")
