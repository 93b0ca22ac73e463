"""What the step compiles to, and what a long run keeps in memory."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.engine.batch import Hyperparameters, MicroBatch, Variant
from hvdtrain.engine.step import forward_backward
from hvdtrain.input.augmentation.mixing import Mix
from tests import jobs
from tests.replicas import replica_for

WATCH_MEMORY = """
import json, sys, psutil, hvdtrain
sizes = []
def note(record):
    if record["kind"] == "eval":
        sizes.append(psutil.Process().memory_info().rss / 2**20)
hvdtrain.train(sys.argv[1], note, data_dir=sys.argv[2], log_dir=sys.argv[3], verbosity=0, save_checkpoints_steps=20)
print(json.dumps(sizes))
"""


def test_the_fp16_step_has_no_fp32_convolution_and_transposes_no_activation(tiny_data):
    replica = replica_for(jobs.small_table(model="resnet18", precision="fp16", xla=True), tiny_data)
    arrays = np.zeros((8, 64, 64, 3), np.uint8), np.zeros(8, np.int64), np.int64(0), np.float32(Mix())
    batch = MicroBatch(*map(tf.constant, (*arrays, np.float32(Hyperparameters(0, 0, 0, 0, 0, 0, 8)), np.arange(8))))
    learner = replica.learner

    @tf.function(jit_compile=True, autograph=False)
    def compiled(batch):
        return forward_backward(learner, Variant(), batch, *learner.state.read(), [])

    hlo = compiled.experimental_get_compiler_ir(batch)(stage="hlo")
    assert re.findall(r"= (\w+)\[[\d,]*\]\S* convolution\(", hlo) == ["f16"] * (
        3 * 20 - 1
    )  # no gradient for the images
    assert set(re.findall(r"= (\w+)\[[\d,]*\]\S* dot\(", hlo)) == {"f16"}
    reordered = re.findall(r"= \w+\[8,\d+,\d+,\d+\]\S* transpose\(.*?dimensions=\{([\d,]+)\}", hlo)
    assert set(reordered) <= {"0,1,2,3"}


@pytest.mark.long
@pytest.mark.ranks
def test_memory_levels_off_over_twelve_phases_and_many_steps(tiny_data, tmp_path):
    phases = [{"epoch": [4 * n, 4 * n + 4], "lr": 0.01, "batch_size": 5, "image_size": 24 - n} for n in range(12)]
    table = jobs.write_table(tmp_path, jobs.small_table(ranks=1, phases=phases, eval={"every_epochs": 4}))
    command = [sys.executable, "-c", WATCH_MEMORY, table, tiny_data, tmp_path / "run"]
    result = subprocess.run(command, cwd=jobs.ROOT, capture_output=True, text=True, timeout=jobs.TIMEOUT, check=True)
    megabytes = json.loads(result.stdout)
    print(megabytes)
    assert len(megabytes) == 12 and jobs.summary(tmp_path / "run")["step"] == 1440
    assert megabytes[-1] < 1.1 * megabytes[1]
