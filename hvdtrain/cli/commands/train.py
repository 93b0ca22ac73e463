"""Train a model from a strategy table. Run the same command again to resume a stopped run."""

import argparse
from collections.abc import Sequence

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json
from hvdtrain.cli.parser import Parser
from hvdtrain.cluster.environment import launched_rank
from hvdtrain.runs.options import TrainOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, TrainOptions)


def parse_options(words: Sequence[str]) -> TrainOptions:
    parser = Parser("hvdtrain train")
    add_arguments(parser)
    return flags.options_from(parser.parse(words), TrainOptions)


def run(args: argparse.Namespace) -> int:
    from hvdtrain.training.main import train

    summary, exit_code = train(flags.options_from(args, TrainOptions))
    if args.json and launched_rank() == 0:
        print_json(summary)
    return exit_code
