"""`python -m tests.faults FLAGS` is hvdtrain with the faults that the variable FAULTS lists, as JSON:

    [{"do": "raise", "rank": 1, "at": "step", "step": 3}, {"do": "sleep", "seconds": 30, "at": "save"}]

`at` is start, step (the default), eval, save, or model (inside the graph, with tests.user_models:with_hook).
`rank` and `step` default to all. `do` is sleep, jitter, raise, hang, overflow, drift, or a signal's name.
"""

import json
import os
import random
import signal
import sys
import time

from hvdtrain.cli import main
from hvdtrain.cluster import devices
from hvdtrain.cluster.environment import launched_rank

FAULTS = json.loads(os.environ.get("FAULTS", "null")) or []
_step = None


def strike(at, step=None, replica=None):
    for fault in FAULTS:
        wanted = (fault.get("at", "step"), fault.get("rank", launched_rank()), fault.get("step", step))
        if wanted != (at, launched_rank(), step):
            continue
        match fault["do"]:
            case "sleep":
                time.sleep(fault["seconds"])
            case "jitter":
                time.sleep(random.SystemRandom().uniform(0, 0.03))
            case "raise":
                raise RuntimeError("the planted fault")
            case "hang":
                time.sleep(3600)
            case "overflow":
                return True
            case "drift":
                weights = replica.learner.state.model.trainable[0]
                weights.assign(weights * 1.001)
            case name:
                os.kill(os.getpid(), signal.Signals[name])
    return False


def plant():
    from hvdtrain.runs import checkpoint_store
    from hvdtrain.tasks.evaluation import Evaluator
    from hvdtrain.training.precise_bn import PreciseBN
    from tests import user_models

    before_step = PreciseBN.before_step
    evaluate = Evaluator.evaluate
    write = checkpoint_store.write_checkpoint

    def faulty_step(self, at, batch):
        global _step
        _step = at.step
        strike("step", at.step, self._replica)
        return before_step(self, at, batch)

    def faulty_evaluate(*arguments):
        global _step
        _step = None
        strike("eval")
        return evaluate(*arguments)

    def faulty_write(checkpoint, folder):
        write(checkpoint, folder)
        strike("save", checkpoint.state.step)

    PreciseBN.before_step = faulty_step
    Evaluator.evaluate = faulty_evaluate
    checkpoint_store.write_checkpoint = faulty_write
    user_models.hook = lambda: _step is not None and strike("model", _step)


def import_then_plant(original=devices.import_tensorflow):
    devices.import_tensorflow = original
    tensorflow = original()
    plant()
    strike("start")
    return tensorflow


if __name__ == "__main__":
    devices.import_tensorflow = import_then_plant
    sys.exit(main())
