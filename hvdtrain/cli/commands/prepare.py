"""Turn a data set into shuffled training shards, with one folder for each image size.

SOURCE is a folder or an archive in any known layout, and is never changed. Instead of SOURCE, you can give each split
with --train and --validation. After an interruption, run the same command again to continue. Under mpirun, the ranks
share the work.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json
from hvdtrain.cluster.environment import launched_size
from hvdtrain.cluster.sharing import share_work
from hvdtrain.datasets.left_out import left_out_lines
from hvdtrain.datasets.prepare.settings import PrepareOptions, SourceOptions, prepare_as_asked
from hvdtrain.datasets.prepare.workers import RunTasks, local_workers
from hvdtrain.datasets.shards.manifest import MANIFEST_NAME
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.readings import Doubt
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.flags import flags_of, path

_SET_BY_A_READING = ("layout", TRAIN, VALIDATION, *ColumnNames._fields)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=path,
        metavar="[SOURCE]",
        help="a folder or an archive; omit it when giving --train or --validation",
    )
    # SOURCE does not use nargs="?", because argparse would then reject a flag between SOURCE and DEST. If only one path
    # is given, `run` treats it as DEST.
    parser.add_argument(
        "dest", type=path, metavar="DEST", help="the output folder, or an s3:// or gs:// URL"
    ).required = False
    flags.add_flags(parser, PrepareOptions, flags.JsonOption)


@contextmanager
def offering_commands(command: str, options: SourceOptions, *more: str) -> Iterator[None]:
    """Turns a `Doubt` about an ambiguous source into an error that offers a full command for each interpretation."""
    try:
        yield
    except Doubt as doubt:
        words = list(more)
        for name in flags_of(type(options)):
            if name not in _SET_BY_A_READING and (value := getattr(options, name)) != getattr(type(options), name):
                text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
                words += [f"--{name}"] if value is True else [f"--{name}", text]
        raise InputError(doubt.with_commands(command, words)) from doubt


def run(args: argparse.Namespace) -> int:
    if not args.dest:
        if not (args.train or args.validation or args.unlabelled):
            raise InputError("the following arguments are required: DEST. See `hvdtrain prepare --help`.")
        args.dest = args.source
        args.source = None
    if launched_size() == 1:
        _prepare(args, None)
    else:
        with local_workers(args.workers or 1) as run_here:
            share_work(lambda run_everywhere: _prepare(args, run_everywhere), run_here)
    return EXIT_DONE


def _prepare(args: argparse.Namespace, run_tasks: RunTasks | None) -> None:
    options = flags.options_from(args, PrepareOptions)
    with offering_commands("prepare", options, str(args.dest), *(["--json"] if args.json else [])):
        manifest = prepare_as_asked(args.source, args.dest, options, run_tasks)
    if args.json:
        print_json(manifest.document())
        return
    counts = " and ".join(f"{count:,} {split}" for split, count in manifest.splits.items())
    print(f"{args.dest}: {counts} images in {', '.join(f'{size}/' for size in manifest.sizes)}")
    for line in left_out_lines(manifest.left_out):
        print(line)
    if manifest.skipped:
        print(f"Skipped as unreadable: {len(manifest.skipped):,}, listed in {args.dest / MANIFEST_NAME}")
