"""The program that `launch` and `doctor` run on each host to report its versions and hardware.

Given training flags, it also checks the table and the data on that host.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hvdtrain.cli.commands.train import parse_options
from hvdtrain.errors import ERROR_PREFIX, EXIT_DONE, HvdtrainError
from hvdtrain.launchers.survey import own_facts
from hvdtrain.runs import preflight
from hvdtrain.stores.path import store_path
from hvdtrain.strategy.overrides import table_of
from hvdtrain.terminal import say


def main(flags: Sequence[str]) -> int:
    try:
        if flags:
            _check(flags)
        print(own_facts().to_line())
    except HvdtrainError as error:
        say(f"{ERROR_PREFIX}{error}")
        return error.exit_code
    return EXIT_DONE


def _check(flags: Sequence[str]) -> None:
    options = parse_options(flags)
    # Data in an object store is not checked here. It is the same from every host, and only the ranks receive the
    # credentials that -x names.
    places = [options.data_dir, *(it.data_dir for it in table_of(options).eval.named_sets().values())]
    is_on_disk = not any(store_path(str(place)) for place in places)
    with tempfile.TemporaryDirectory() as elsewhere:  # only rank 0's host needs the run folder
        preflight.check(replace(options, log_dir=Path(elsewhere), num_gpus=None), ranks=1, check_data=is_on_disk)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
