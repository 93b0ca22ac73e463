"""The `input` and `evaluation` of ours.py, for release 5f90b24. Run it with that release on PYTHONPATH."""

import importlib
import itertools
import sys


def released(module):
    return importlib.import_module(f"hvdtrain.{module}")


part = sys.argv[1]
options = released("cli.train").parse_options(sys.argv[2:])
cluster = released("cluster.connect").connect(options)
job = released("runs.job").open_job(released("runs.preflight").table_of(options), options.data_dir)
engine = released("training.beginning").begin(job, cluster, options, None)[0]
batches = engine.batches(range(job.plan.total_steps))
validation = engine.evaluator.data
for step in itertools.count():
    next(batches) if part == "input" else list(validation.read(validation.batches, 1, "/CPU:0"))
    print(f"steps@{step}")
