"""Write one self-contained HTML page about one or more runs, and a DAWNBench TSV for each."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.atomic import write_atomically
from hvdtrain.cli import flags
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.flags import OneOf, at_least, flag_group, path
from hvdtrain.runs.report import AXES, RecordedRun, dawnbench_tsv, report_html

_flag = flag_group(None)


@dataclass(frozen=True)
class ReportOptions:
    runs: Sequence[Path]
    out: Path | None = _flag(None, path, "FILE", "the page to write (default: report.html in the first run's folder)")
    axis: str = _flag("time", OneOf(*AXES), None, "the x-axis that the page shows first (default: {default})")
    price: float | None = _flag(None, at_least(0.0), "X", "a whole job's price for an hour, to show time as money")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=path, metavar="RUN", help="each run's --log_dir")
    flags.add_flags(parser, ReportOptions)


def run(typed: argparse.Namespace) -> int:
    args = flags.options_from(typed, ReportOptions)
    runs = [RecordedRun.read(path) for path in args.runs]
    page: Path = args.out or args.runs[0] / "report.html"
    if page.is_dir():
        page /= "report.html"
    files = {page: report_html(runs, args.axis, args.price)}
    for number, recorded in enumerate(runs, 1):
        files[page.with_name(f"{page.stem}-dawnbench{f'-{number}' if len(runs) > 1 else ''}.tsv")] = dawnbench_tsv(
            recorded
        )
    for file, content in files.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content)
        except OSError as error:
            raise InputError(f"{file}: cannot be written: {error.strerror}. Choose another --out.") from error
        print(file)
    return EXIT_DONE
