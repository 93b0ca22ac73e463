"""Classify image files and folders: `predict RUN IMAGE...`, or `predict --pretrained NAME IMAGE...`.

A file that cannot be read is reported and skipped, and the exit code is then 2.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json, print_table
from hvdtrain.csv_text import csv_text
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.flags import OneOf, flag_group, path
from hvdtrain.serving.calls import predict
from hvdtrain.serving.options import PredictOptions

_COLUMNS = ["file", "rank", "label", "name", "probability", "display_name"]


@dataclass(frozen=True)
class Printing(flags.JsonOption):
    format: str = flag_group(None)(
        "table", OneOf("table", "csv", "json"), None, "how to print the predictions (default: {default})"
    )


def add_run_and_images(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=path,
        metavar="PATH",
        help="the run and then the images; with --pretrained, only the images",
    )


def split_off_run(args: argparse.Namespace) -> None:
    """Moves the run out of `args.paths`, which then holds only the images."""
    args.run = None if args.pretrained else args.paths.pop(0)
    if not args.paths:
        raise InputError("give a run folder and then the images, or --pretrained and the images.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_and_images(parser)
    flags.add_flags(parser, PredictOptions, Printing)


def run(args: argparse.Namespace) -> int:
    split_off_run(args)
    results = predict(flags.options_from(args, PredictOptions), args.paths)
    if args.json or args.format == "json":
        print_json(results)
    elif args.format == "csv":
        print(csv_text([_COLUMNS, *_rows(results)]), end="")
    else:
        _print_for_people(list(_rows(results)))
    if failures := [f"{result['file']}: {result['error']}" for result in results if "error" in result]:
        raise InputError(f"{len(failures)} file(s) could not be read:\n" + "\n".join(failures))
    return EXIT_DONE


def _rows(results: list[dict[str, Any]]) -> Iterator[list[str]]:
    for result in results:
        for rank, guess in enumerate(result.get("predictions", []), 1):
            cells = [result["file"], rank, guess["label"], guess["name"], f"{guess['probability']:.6f}"]
            yield [str(cell).encode(errors="backslashreplace").decode() for cell in (*cells, guess["display_name"])]


def _print_for_people(rows: list[list[str]]) -> None:
    has_english = any(row[-1] != row[_COLUMNS.index("name")] for row in rows)
    columns = _COLUMNS if has_english else _COLUMNS[:-1]
    print_table(columns, ([" ".join(cell.splitlines()) for cell in row[: len(columns)]] for row in rows))
