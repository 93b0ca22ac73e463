"""Train a classifier from a folder of labelled images: prepare, choose a table, train, evaluate and report.

SOURCE is anything that `prepare` can read or has written. If it has no validation split, one is held out from the
training images. Run the same command again to resume.
"""

import argparse

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json
from hvdtrain.cluster.environment import launched_rank
from hvdtrain.flags import path
from hvdtrain.metrics.wording import describe_earlier_best, describe_scores
from hvdtrain.tuning.options import FinetuneOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=path, nargs="?", metavar="SOURCE", help="a folder or an archive")
    flags.add_flags(parser, FinetuneOptions)


def run(args: argparse.Namespace) -> int:
    from hvdtrain.tuning.finetuning import finetune

    summary, exit_code = finetune(args.source, flags.options_from(args, FinetuneOptions))
    if launched_rank() == 0 and args.json:
        print_json(summary)
    elif launched_rank() == 0 and summary["report"]:
        if summary["eval"]:
            print(f"Validation: {describe_scores(summary['eval'])}{describe_earlier_best(summary)}")
        print(f"Report: {summary['report']}")
    return exit_code
