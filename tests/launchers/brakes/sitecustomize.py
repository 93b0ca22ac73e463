"""On PYTHONPATH, this lets a test hold a real job at a known point. Each brake is on while its file exists."""

import itertools
import os
import sys
import time
from pathlib import Path

FREE_STEPS = 25


def install(folder):
    from hvdtrain.runs.checkpoint_store import CheckpointStore
    from hvdtrain.training.stopping import StopRequests

    wanted = StopRequests.wanted
    add = CheckpointStore.add
    calls = itertools.count()

    def wanted_slowly(self):
        if next(calls) > FREE_STEPS and (folder / "slow-steps").exists():
            time.sleep(0.5)
        return wanted(self)

    def add_when_allowed(self, *args, **kwargs):
        while (folder / "held-saves").exists():
            (folder / "saving").touch()
            time.sleep(0.1)
        return add(self, *args, **kwargs)

    StopRequests.wanted = wanted_slowly
    CheckpointStore.add = add_when_allowed


if "--log_samples" in " ".join(sys.orig_argv) and "launch" not in sys.orig_argv:
    install(Path(os.environ["HVDTRAIN_TEST_BRAKES"]))
