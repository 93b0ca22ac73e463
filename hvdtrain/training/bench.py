"""`hvdtrain bench`: each phase's input, compute and allreduce, alone and together, on the ranks that run."""

import time
from collections.abc import Callable
from contextlib import closing

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.job import open_job
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.forecast import PhaseSpeed, Speeds
from hvdtrain.strategy.overrides import settle_ranks
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.strategy.table import Table
from hvdtrain.terminal import say
from hvdtrain.training.beginning import begin
from hvdtrain.training.engine import Engine
from hvdtrain.training.step import Votes

_WARM_UP_CALLS = 2
_MIN_CALLS = 3


def bench(table: Table, options: TrainOptions, cluster: Cluster, clock: Clock, seconds: float) -> Speeds:
    table = settle_ranks(table, cluster.size, options.num_gpus)
    job = open_job(table, options.data_dir, options.label_base, cluster.pulse.tick)
    engine, _ = begin(job, cluster, options, None)
    engine.rehearse(0, say if cluster.rank == 0 else lambda message: None, lambda: False)
    startup_seconds = clock.total
    measured: dict[object, PhaseSpeed] = {}
    phases = []
    for phase in job.plan.phases:
        kind = phase.settings.model_dump_json(exclude={"epoch", "lr", "lr_method", "momentum"})
        measured[kind] = measured.get(kind) or _bench_phase(engine, phase, seconds)
        phases.append(measured[kind].model_copy(update={"phase": phase.index + 1}))
    return Speeds(
        model=table.model,
        world_size=cluster.size,
        precision=engine.precision,
        xla=engine.xla,
        train_images=job.plan.phases[0].images,
        startup_seconds=startup_seconds,
        eval_seconds=_evaluation_seconds(engine),
        phases=phases,
    )


def _bench_phase(engine: Engine, phase: PlannedPhase, seconds: float) -> PhaseSpeed:
    cluster, pieces, at = engine.cluster, engine.pieces(phase), engine.job.plan.at(phase.start_step)
    steps = range(phase.start_step, phase.end_step)
    with closing(engine.batches(steps, endless=True)) as batches:
        batch = next(batches)
        input_alone = _seconds_a_call(cluster, lambda: next(batches).labels, seconds)
        together = _seconds_a_call(cluster, lambda: engine.step.run(at, pieces, next(batches), Votes())[0], seconds)

    def compute() -> tf.Tensor:
        return engine.step.apply(at, engine.step.sum_gradients(at, pieces, batch, Votes(), reduce=False)[0])

    wire = tf.float16 if engine.job.table.compression == "fp16" else tf.float32
    parts = engine.network.parts[-1:] if phase.settings.freeze_backbone else engine.network.parts
    buckets = [tf.zeros(part.weights.size, wire) for part in parts]

    @tf.function(autograph=False)
    def allreduce(tensors: list[tf.Tensor]) -> tf.Tensor:
        return tf.stack([cluster.allreduce(it, f"bench_{phase.index}_{index}")[0] for index, it in enumerate(tensors)])

    alone = {
        "input": input_alone,
        "compute": _seconds_a_call(cluster, compute, seconds),
        "allreduce": _seconds_a_call(cluster, lambda: allreduce(buckets), seconds) if cluster.size > 1 else 0.0,
    }
    return PhaseSpeed(
        phase=phase.index + 1,
        image_size=phase.settings.image_size,
        global_batch=phase.global_batch,
        freeze_backbone=phase.settings.freeze_backbone,
        **alone,
        together=together,
        images_per_second=phase.global_batch / together,
        bottleneck=max(alone, key=alone.__getitem__),
    )


def _seconds_a_call(cluster: Cluster, call: Callable[[], tf.Tensor], seconds: float) -> float:
    """Of the slowest rank. All make the same number of calls, since a call may be a collective."""

    def timed(count: int) -> float:
        cluster.allgather(None)
        started = time.perf_counter()
        for _ in range(count):
            result = call()
            cluster.pulse.tick()
        np.asarray(result)  # waits for the GPU
        return max(cluster.allgather((time.perf_counter() - started) / count))

    timed(_WARM_UP_CALLS)
    return timed(max(_MIN_CALLS, round(seconds / timed(_MIN_CALLS))))


def _evaluation_seconds(engine: Engine) -> float:
    """From a few batches for each rank."""
    data = engine.evaluator.data
    total = sum(len(batch.indices) for batch in data.batches)
    data.batches = data.batches[: 8 * engine.cluster.size]
    started = time.perf_counter()
    scores = engine.evaluator.evaluate(engine.weights_for_use)
    assert scores is not None
    return (time.perf_counter() - started) * total / len(scores.labels)
