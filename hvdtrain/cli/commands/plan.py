"""Show a table's phases with their steps, global batch sizes and learning rates."""

import argparse
from typing import Any

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json, print_table
from hvdtrain.errors import EXIT_DONE
from hvdtrain.runs.planning import PlanOptions, describe_plan
from hvdtrain.terminal import duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, PlanOptions)


def run(args: argparse.Namespace) -> int:
    (print_json if args.json else _print)(describe_plan(flags.options_from(args, PlanOptions)))
    return EXIT_DONE


def _print(document: dict[str, Any]) -> None:
    print_table(
        ["phase", "epochs", "steps", "global batch", "size", "data", "rate"],
        [
            [
                number,
                "{:g}-{:g}".format(*phase["epoch"]),
                f"{phase['start_step']}-{phase['end_step']}",
                f"{phase['global_batch']} ({phase['batch_size']} x {document['ranks']})",
                "{}x{}".format(*phase["image_size"]),
                phase["data_dir"],
                "{:g} to {:g}, {}".format(*phase["lr"], phase["lr_method"]),
            ]
            for number, phase in enumerate(document["phases"], 1)
        ],
    )
    print(
        f"\n{document['model']}: {document['total_steps']:,} steps on {document['phases'][0]['train_images']:,} images."
    )
    if document["rank_advice"]:
        print(document["rank_advice"])
    for step, rate in document["lr_at"].items():
        print(f"Rate at step {step}: {rate:.6g}")
    if predicted := document.get("forecast"):
        cost = "" if predicted["cost"] is None else f", at a cost of {predicted['cost']:,.2f}"
        print(f"Predicted time: {duration(predicted['seconds'])}{cost}.")
        if predicted["measured_ranks"] != predicted["ranks"]:
            print(
                f"That is modelled for {predicted['ranks']} rank(s) from a measurement on "
                f"{predicted['measured_ranks']}. Waiting for the allreduce takes "
                f"{duration(predicted['allreduce_seconds'])} of it."
            )
