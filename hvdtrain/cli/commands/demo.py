"""Prepare Fashion-MNIST and train a small ResNet on it with 2 ranks, building Horovod first if needed."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.cli import flags, main
from hvdtrain.datasets.demo_data import demo_source
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.errors import EXIT_DONE
from hvdtrain.flags import OneOf, flag_group, path
from hvdtrain.install.gpus import nvidia_gpu_count
from hvdtrain.install.horovod import ensure_horovod
from hvdtrain.terminal import say

_flag = flag_group(None)


@dataclass(frozen=True)
class DemoOptions:
    flags: Sequence[str] = ()  # the training flags, which follow `--`
    dir: Path = _flag(Path("hvdtrain-demo"), path, "DIR", "the folder for the data and the run (default: {default})")
    device: str = _flag("auto", OneOf("auto", "cpu"), None, "auto uses a GPU if there is one")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("flags", nargs="*", metavar="-- TRAIN_FLAGS", help="see `hvdtrain train --help`")
    flags.add_flags(parser, DemoOptions)


def run(typed: argparse.Namespace) -> int:
    args = flags.options_from(typed, DemoOptions)
    ensure_horovod()
    name, source = demo_source()
    data_dir = args.dir / name / "data"
    log_dir = args.dir / name / "run"
    prepare(source, data_dir, [28])
    ranks = 1 if args.device != "cpu" and nvidia_gpu_count() == 1 else 2
    where = [f"--data_dir={data_dir}", f"--log_dir={log_dir}", f"--device={args.device}"]
    exit_code = main(["launch", "-np", str(ranks), "--", "--strategy=demo", *where, *args.flags])
    if exit_code == EXIT_DONE:
        say(f"That was {name}. Next, try: hvdtrain report {log_dir}")
    return exit_code
