"""An engine in the test's own process, for what needs no second rank."""

from contextlib import closing

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.devices import Device
from hvdtrain.runs.job import open_job
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.loading import stored_table
from hvdtrain.training.beginning import begin
from hvdtrain.training.step import Votes


def engine_for(table, data_dir, resumed=None):
    return begin(open_job(stored_table(table), data_dir), Cluster(Device(False, 2)), TrainOptions(), resumed)[0]


def run_steps(engine, steps):
    """Returns each step's loss, top-1 and top-5."""
    with closing(engine.batches(steps)) as batches:
        planned = map(engine.job.plan.at, steps)
        return [engine.step.run(at, engine.pieces(at.phase), next(batches), Votes())[0].numpy() for at in planned]
