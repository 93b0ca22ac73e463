"""hvdtrain's parts alone: `input` delivers batches, `bare` repeats the step on one batch. Takes training's flags."""

import itertools
import sys

from hvdtrain.cli.train import parse_options
from hvdtrain.cluster.connect import connect
from hvdtrain.runs.job import open_job
from hvdtrain.runs.preflight import table_of

part, options = sys.argv[1], parse_options(sys.argv[2:])
cluster = connect(options)
job = open_job(table_of(options), options.data_dir)

from hvdtrain.training.beginning import begin  # noqa: E402
from hvdtrain.training.step import Votes  # noqa: E402

engine, at = begin(job, cluster, options, None)[0], job.plan.at(0)
batches = engine.batches(range(job.plan.total_steps))
batch = next(batches)
for step in itertools.count():
    if part == "input":
        next(batches)
    else:
        engine.step.run(at, engine.pieces(at.phase), batch, Votes())
    print(f"steps@{step}")
