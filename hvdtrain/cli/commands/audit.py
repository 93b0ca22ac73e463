"""Find labels that are probably wrong, and near copies. SOURCE is anything that `prepare` reads, and is never changed.

It writes labels.csv, duplicates.csv and report.html to --out. Under mpirun or horovodrun, the ranks share the images.
"""

import argparse

from hvdtrain.cli import flags
from hvdtrain.cli.commands.prepare import offering_commands
from hvdtrain.cli.output import print_json
from hvdtrain.errors import EXIT_DONE
from hvdtrain.flags import path
from hvdtrain.serving.calls import audit
from hvdtrain.serving.options import AuditOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", type=path, metavar="SOURCE", help="a folder, an archive or a prepared set")
    flags.add_flags(parser, AuditOptions, flags.JsonOption)


def run(args: argparse.Namespace) -> int:
    options = flags.options_from(args, AuditOptions)
    with offering_commands("audit", options):
        found = audit(options, args.source)
    if found and args.json:
        print_json(found)
    elif found:
        print(
            f"{found['report']}: of {found['images']:,} images, {found['doubtful']:,} have a doubtful label, and "
            f"{found['duplicates']:,} pairs are near copies."
        )
    return EXIT_DONE
