"""Evaluate a run's checkpoints or pretrained weights. Under mpirun or horovodrun, the ranks split the images."""

import argparse

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json, print_table
from hvdtrain.cluster.environment import launched_rank
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.flags import path
from hvdtrain.metrics.wording import describe_interval
from hvdtrain.serving.calls import evaluate, scores_document
from hvdtrain.serving.options import ScoringOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", type=path, metavar="RUN", help="a run's --log_dir, or a checkpoint")
    parser.add_argument("data", nargs="?", type=path, metavar="DATA", help="the same as --data_dir")
    flags.add_flags(parser, ScoringOptions, flags.JsonOption)


def run(args: argparse.Namespace) -> int:
    if args.pretrained and not (args.data or args.data_dir):
        args.run, args.data = None, args.run
    if args.data and args.data_dir:
        raise InputError("give the data once: after the run, or as --data_dir.")
    args.data_dir = args.data or args.data_dir
    options = flags.options_from(args, ScoringOptions)
    results = evaluate(options)
    if launched_rank() > 0:
        return EXIT_DONE
    if args.json:
        print_json(scores_document(results, options))
        return EXIT_DONE
    more = {"map": "mAP", "f1": "F1"} if "map" in results[0][1] else {"balanced_top1": "balanced top-1"}
    rows = [
        [
            "-" if step is None else step,
            it["count"],
            f"{it['top1']:.2%}",
            f"{it['top5']:.2%}",
            "NaN" if it["loss"] is None else f"{it['loss']:.4f}",
            *(f"{it[key]:.2%}" for key in more),
            describe_interval(it) if "top1_low" in it else "-",
        ]
        for step, it in results
    ]
    print_table(["step", "images", "top-1", "top-5", "loss", *more.values(), "top-1's 95% interval"], rows)
    if subset := results[0][1].get("subset"):
        print(f"Scored over the classes of {subset} only.")
    return EXIT_DONE
