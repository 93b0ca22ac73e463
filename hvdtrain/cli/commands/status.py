"""Say whether a run is running, stalled, stopped, failed or done."""

import argparse
from dataclasses import dataclass

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json
from hvdtrain.errors import EXIT_DONE
from hvdtrain.flags import at_least, flag_group, path
from hvdtrain.runs.goodput import PARTS, describe_goodput, describe_slow_rank, describe_time
from hvdtrain.runs.status import run_status

_flag = flag_group(None)


@dataclass(frozen=True)
class StatusOptions(flags.JsonOption):
    price: float | None = _flag(None, at_least(0.0), "X", "the whole job's price for an hour, to show time as money")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=path, metavar="RUN", help="the run's --log_dir")
    flags.add_flags(parser, StatusOptions)


def run(typed: argparse.Namespace) -> int:
    args = flags.options_from(typed, StatusOptions)
    status = run_status(typed.run)
    if args.json:
        print_json(status)
        return EXIT_DONE
    of_total = f" of {status['total_steps']}" if "total_steps" in status else ""
    print(f"{status['status']} at step {status['step']}{of_total}: {status['detail']}")
    if scores := status.get("eval"):
        print(f"top-1 {scores['top1']:.2%}, top-5 {scores['top5']:.2%} at step {status['eval_step']}")
    if accounts := status.get("goodput"):
        print(describe_goodput(accounts, args.price))
        for part, title in PARTS.items():
            print(f"  {title:<22}{describe_time(accounts['parts'][part], args.price)}")
    if slow := status.get("slow_rank"):
        print(describe_slow_rank(slow))
    return EXIT_DONE
