"""`hvdtrain bench`: times each phase's input, compute and allreduce, alone and together, on the ranks that run."""

from collections.abc import Callable
from contextlib import closing

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.shards.downloads import download
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.options import BenchOptions
from hvdtrain.strategy.overrides import settle_ranks
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.strategy.speeds import PhaseSpeed, Speeds
from hvdtrain.strategy.table import Table
from hvdtrain.terminal import say
from hvdtrain.training.building import build_replica
from hvdtrain.training.data_access import open_data
from hvdtrain.training.replica import Replica
from hvdtrain.training.stopping import StopRequests
from hvdtrain.training.timing import CACHED_STEPS, evaluation_seconds, is_cached, steady_seconds, steps_of, train_steps
from hvdtrain.training.warm_up import warm_up


def bench(table: Table, options: BenchOptions, cluster: Cluster, clock: Clock) -> Speeds:
    table = settle_ranks(table, cluster.sharing_ranks, options.num_gpus)
    job = open_data(table, options, cluster, StopRequests(clock, None), first_step=0)
    download(job.splits.values(), cluster.pulse.tick)  # so that the timings do not include downloads
    replica, _ = build_replica(job, cluster, options, None)
    replica = warm_up(replica, 0, say if cluster.rank == 0 else lambda message: None)
    segments = replica.learner.network.segments
    startup_seconds = clock.total
    measured: dict[object, PhaseSpeed] = {}
    phases = []
    for phase in job.plan.phases:
        kind = phase.settings.model_dump_json(exclude={"epoch", "lr", "lr_method", "lr_span", "momentum"})
        measured[kind] = measured.get(kind) or _bench_phase(replica, phase, options.seconds)
        phases.append(measured[kind].model_copy(update={"phase": phase.index + 1}))
    return Speeds(
        model=table.model,
        world_size=cluster.size,
        hosts=sum(cluster.allgather(cluster.local_rank == 0)),
        slices=job.plan.slices,
        buckets=len(segments),
        allreduce_bytes=sum(it.weights.size for it in segments) * (4 if table.compression == "none" else 2),
        as_ranks=cluster.as_ranks,
        precision=table.precision_on(cluster.device.is_gpu),
        xla=replica.learner.xla,
        train_images=job.plan.phases[0].images,
        startup_seconds=startup_seconds,
        eval_seconds=_mean_evaluation_seconds(replica, options.seconds),
        phases=phases,
    )


def _bench_phase(replica: Replica, phase: PlannedPhase, seconds: float) -> PhaseSpeed:
    cluster = replica.cluster
    step = replica.step
    share = replica.share(phase)
    steps = range(phase.start_step, phase.end_step)
    fills_cache = is_cached(replica, phase)
    steps = steps[:CACHED_STEPS] if fills_cache else steps
    with closing(replica.batches(steps, endless=True)) as batches:
        for _ in steps if fills_cache else steps[:1]:
            batch = next(batches)
            cluster.pulse.tick()
        alone = {"input": _seconds_a_call(cluster, lambda: next(batches).labels, seconds)}
        train_steps(replica, steps_of(phase, batches, 1))
        together, _ = steady_seconds(cluster, lambda n: train_steps(replica, steps_of(phase, batches, n)), seconds)
    sums = step.local_sums(batch, share)
    allreduce = replica.allreduce
    alone["compute"] = _seconds_a_call(cluster, lambda: step.update(step.local_sums(batch, share), batch), seconds)
    alone["allreduce"] = _seconds_a_call(cluster, lambda: allreduce(sums).metrics, seconds) if allreduce else 0.0
    images = sum(share.micro_batch_sizes) if cluster.as_ranks else phase.global_batch
    return PhaseSpeed(
        phase=phase.index + 1,
        image_size=phase.settings.image_size,
        global_batch=phase.global_batch,
        freeze_backbone=phase.settings.freeze_backbone,
        patch_dropout=phase.settings.patch_dropout,
        **alone,
        together=together,
        images_per_second=images / together,
        bottleneck=max(alone, key=alone.__getitem__),
    )


def _seconds_a_call(cluster: Cluster, call: Callable[[], tf.Tensor], seconds: float) -> float:
    def run(count: int) -> None:
        for _ in range(count):
            result = call()
            cluster.pulse.tick()
        np.asarray(result)  # waits for the GPU

    run(1)
    return steady_seconds(cluster, run, seconds)[0]


def _mean_evaluation_seconds(replica: Replica, seconds: float) -> float:
    """Returns the mean time of the run's evaluations.

    After the first one, some of their images are cached in memory."""
    if not replica.evaluators:
        return 0
    cluster = replica.cluster
    state = replica.learner.state
    (first, kept), *named = (evaluation_seconds(cluster, it, state.for_inference, seconds) for it in replica.evaluators)
    needed = sum(batch.bytes for batch in replica.evaluator.data.batches) / cluster.sharing_ranks
    again = first + (kept - first) * min(1, replica.resources.evaluation_bytes / needed)
    count = replica.job.plan.evaluation_count()
    raw = again if state.ema and replica.job.table.eval.raw_weights else 0
    total = (first + again * (count - 1)) / count + raw + sum(reading for reading, _ in named)
    return total * cluster.size / cluster.sharing_ranks
