"""Opens a job's data on every host, downloading it if it is in an object store.

If asked, it also stages the data on a local disk or reads it into the page cache."""

import threading
import time
from contextlib import suppress

from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.shards.downloads import download, download_in_background, require_room
from hvdtrain.datasets.shards.splits import Split
from hvdtrain.datasets.shards.staging import stage, warm
from hvdtrain.errors import InputError
from hvdtrain.runs.job import Job, advising_prepare, open_job
from hvdtrain.runs.options import JobOptions
from hvdtrain.stores.path import StorePath
from hvdtrain.strategy.table import Table
from hvdtrain.training.stopping import StopRequests

_SECONDS_WORTH_INTERRUPTING = 5  # a shorter start-up ignores a stop request, and continues to a checkpoint


def open_data(table: Table, options: JobOptions, cluster: Cluster, stop: StopRequests, first_step: int) -> Job:
    started = time.monotonic()

    def on_progress() -> None:
        cluster.pulse.tick()
        if time.monotonic() - started > _SECONDS_WORTH_INTERRUPTING:
            stop.leave_if_wanted()

    data_dir = options.data_dir
    if options.stage_dir and not table.synthetic and not isinstance(data_dir, StorePath):
        with cluster.pulse.doing("staging the data", slow=True), advising_prepare(table, data_dir):
            own = stage(data_dir, table.folders(), options.stage_dir, on_progress) if cluster.local_rank == 0 else None
            data_dir = next(folder for folder in cluster.allgather(own) if folder)
    with cluster.pulse.doing("indexing the data", slow=True):
        job = open_job(table, data_dir, options.label_base, on_progress, options.data_dir, options.stage_dir)
    needed = _in_order_of_need(job, first_step)
    if cluster.local_rank == 0:
        require_room(needed)
        with cluster.pulse.doing("fetching the data", slow=True):
            download(needed[:1], on_progress)
        # ticks, so that a step that waits for a download is not reported as hung.
        download_in_background(needed[1:], cluster.pulse.tick)
    if options.warm and not options.stage_dir and cluster.local_rank == 0:
        threading.Thread(
            target=_warm, args=[[split for split in needed if not split.fetch]], name="warm", daemon=True
        ).start()
    return job


def _in_order_of_need(job: Job, first_step: int) -> list[Split]:
    splits = [job.training_split(phase) for phase in job.plan.phases if phase.end_step > first_step]
    evaluated = job.splits.get((job.table.eval.data_dir, job.table.eval.prefix))
    splits[1:1] = [evaluated, *(split for split, _ in job.named_sets.values())]
    return [split for split in dict.fromkeys(splits) if split]


def _warm(splits: list[Split]) -> None:
    """Reads the shards into the page cache while the model is built and compiled."""
    with suppress(InputError):  # training will hit the same error and report it
        warm(dict.fromkeys(shard for split in splits for shard in split.shards))
