"""hvdtrain's parts alone, with training's flags. `input` delivers batches, `evaluation` delivers all of the validation
set, and `bare` repeats the step on one batch."""

import itertools
import sys
import time

from hvdtrain.cli.commands.train import parse_options
from hvdtrain.cluster.connect import connect
from hvdtrain.runs.job import open_job
from hvdtrain.strategy.overrides import table_of

part = sys.argv[1]
options = parse_options(sys.argv[2:])
cluster = connect(options)
job = open_job(table_of(options), options.data_dir)

from hvdtrain.training.building import build_replica  # noqa: E402

replica, _ = build_replica(job, cluster, options, None)
phase = job.plan.phases[0]
batches = replica.batches(range(job.plan.total_steps))
validation = replica.evaluator.data
batch = next(batches)
work = {
    "input": lambda: next(batches),
    "evaluation": lambda: list(validation.read(validation.batches, 1, "/CPU:0")),
    "bare": lambda: replica.train_on(phase, batch),
}[part]
for step in itertools.count():
    work()
    print(f"steps@{step} cpu@{time.process_time()}")
