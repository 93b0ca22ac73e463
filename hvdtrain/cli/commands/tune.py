"""Write a table that trains within --budget on these ranks. Launch this command as you launch training.

It times the model at each candidate image size, and finds the learning rate with short trials. Tuning takes at most
half as long as the budget, in addition to the training run. If it is stopped, run the same command again to continue.
"""

import argparse
import shlex

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json
from hvdtrain.cluster.environment import launched_rank, launched_size
from hvdtrain.errors import EXIT_DONE
from hvdtrain.terminal import duration
from hvdtrain.tuning.options import TuneOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, TuneOptions)


def run(args: argparse.Namespace) -> int:
    from hvdtrain.tuning.session import tune

    options = flags.options_from(args, TuneOptions)
    result = tune(options)
    if launched_rank() == 0 and args.json:
        print_json(result)
    elif launched_rank() == 0:
        start = ["launch", "-np", str(launched_size()), "--"] if launched_size() > 1 else []
        command = ["hvdtrain", *start, "--strategy", result["table"], "--data_dir", str(options.data_dir)]
        print(
            f"{result['table']}: {result['epochs']:g} epochs, predicted to take {duration(result['predicted_seconds'])}"
        )
        print(f"Run it with: {shlex.join(command)} --log_dir RUN")
    return EXIT_DONE
