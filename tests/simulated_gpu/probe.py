"""`python -m tests.simulated_gpu.probe FLAGS`: runs `hvdtrain`, and has rank 0 print what it asked of the driver.

The last line of the output is JSON: `total` for the whole run, and `steps` for the thirty steps from step 8 on. With
PROBE_STEP_SECONDS and PROBE_ALLREDUCE_SECONDS, a step's kernels and its allreduces are said to take that long.
"""

import ctypes
import json
import os
import sys
import time

from hvdtrain.cli import main
from hvdtrain.cluster import connect
from hvdtrain.cluster.environment import launched_rank

STEPS = 30
_CALIBRATED = (2, 4)  # the steps between which the work of a step is counted
_MEASURED = (8, 8 + STEPS)  # before the step at which the ranks wait for the GPU, to time themselves
MAX_STEPS = _MEASURED[1] + 4  # so that batches are still being delivered at the end


def report_of(job):
    return json.loads(next(line for line in job.output.splitlines() if line.startswith('{"total"')))


class Probe:
    def __init__(self):
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._driver.simulated_counters.restype = ctypes.c_char_p
        self._before_step = []

    def counters(self):
        return json.loads(self._driver.simulated_counters()) | {
            "seconds": time.perf_counter(),
            "cpu_seconds": time.process_time(),
        }

    def between(self, first, last):
        before = self._before_step[first]
        return {name: value - before.get(name, 0) for name, value in self._before_step[last].items()}

    def note_step(self):
        self._before_step.append(self.counters())
        if len(self._before_step) == _CALIBRATED[1] + 1:
            work = self.between(*_CALIBRATED)
            steps = _CALIBRATED[1] - _CALIBRATED[0]
            kernel = steps * float(os.environ.get("PROBE_STEP_SECONDS", 0)) / work["kernels"]
            byte = steps * float(os.environ.get("PROBE_ALLREDUCE_SECONDS", 0)) / work.get("allreduce_bytes", 1)
            self._driver.simulated_durations(ctypes.c_double(kernel), ctypes.c_double(byte))

    def report(self):
        steps = self.between(*_MEASURED) if len(self._before_step) > _MEASURED[1] else None
        return {"total": self.counters(), "steps": steps}


def _watch_steps(probe):
    """Has the probe called before each step. It has to wait until hvdtrain has imported TensorFlow in its own way."""
    claim_device = connect.claim_device

    def claim_and_watch(*arguments):
        device = claim_device(*arguments)
        from hvdtrain.input.augmentation import device_effects
        from hvdtrain.input.caches.device import DeviceCache
        from hvdtrain.training.replica import Replica

        # These compare pixels, which are all zero here. Told that they agree, the run takes the path of a real GPU.
        wrong_operations = device_effects._wrong_operations
        device_effects._wrong_operations = lambda increasing: wrong_operations(increasing)[:0]
        DeviceCache.agrees_with_host = lambda *_: True
        train_on = Replica.train_on
        Replica.train_on = lambda *arguments: probe.note_step() or train_on(*arguments)
        return device

    connect.claim_device = claim_and_watch


if __name__ == "__main__":
    probe = Probe()
    _watch_steps(probe)
    code = main(sys.argv[1:])
    if launched_rank() == 0:
        print(json.dumps(probe.report()), flush=True)
    sys.exit(code)
