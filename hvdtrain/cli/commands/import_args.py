"""Turn the args.yaml that timm's train.py saves, or one of its --config files, into a table that trains as timm would.

Every argument is translated, known to be harmless, or refused by name. Without --out, the table is printed.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.atomic import write_atomically
from hvdtrain.cli import flags
from hvdtrain.datasets.locks import writing
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.flags import at_least, flag_group, path
from hvdtrain.timm_args.translation import import_args

_flag = flag_group(None)


@dataclass(frozen=True)
class ImportOptions:
    np: int | None = _flag(None, at_least(1), "N", "the number of GPUs that timm trained on")
    out: Path | None = _flag(None, path, "TABLE", "the file to write")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("arguments", type=path, metavar="ARGS.yaml", help="timm's arguments")
    flags.add_flags(parser, ImportOptions)


def run(args: argparse.Namespace) -> int:
    if not args.np:
        raise InputError("give --np, the number of GPUs that timm trained on. Its batch_size is for one of them.")
    text = import_args(args.arguments, args.np)
    if not args.out:
        print(text, end="")
        return EXIT_DONE
    with writing(args.out, "Choose another --out."):
        if args.out.exists() and args.out.read_bytes() != text.encode():
            raise InputError(f"{args.out}: exists, and would be replaced. Delete it, or choose another --out.")
        args.out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(args.out, text)
    print(args.out)
    return EXIT_DONE
