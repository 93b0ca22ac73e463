"""Say whether a run is running, stalled, stopped, failed or done."""

import argparse

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json
from hvdtrain.errors import EXIT_DONE
from hvdtrain.flags import path
from hvdtrain.runs.status import run_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=path, metavar="RUN", help="the run's --log_dir")
    flags.add_flags(parser, flags.JsonOption)


def run(args: argparse.Namespace) -> int:
    status = run_status(args.run)
    if args.json:
        print_json(status)
        return EXIT_DONE
    of_total = f" of {status['total_steps']}" if "total_steps" in status else ""
    print(f"{status['status']} at step {status['step']}{of_total}: {status['detail']}")
    if scores := status.get("eval"):
        print(f"top-1 {scores['top1']:.2%}, top-5 {scores['top5']:.2%} at step {status['eval_step']}")
    return EXIT_DONE
