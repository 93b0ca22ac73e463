"""A replica in the test's own process, for what needs no second rank."""

from contextlib import closing

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.devices import Device
from hvdtrain.runs.job import open_job
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.loading import stored_table
from hvdtrain.training.building import build_replica


def replica_for(table, data_dir, resumed=None, as_ranks=None, **options):
    """With `as_ranks`, it builds the graph of that many ranks and does the first one's share."""
    cluster = Cluster(Device(False, 2), as_ranks=as_ranks)
    return build_replica(open_job(stored_table(table), data_dir), cluster, TrainOptions(**options), resumed)[0]


def run_steps(replica, steps):
    """Returns each step's loss, top-1 and top-5."""
    with closing(replica.batches(steps)) as batches:
        planned = map(replica.job.plan.at, steps)
        return [replica.train_on(at.phase, next(batches))[0].numpy()[:3] for at in planned]
