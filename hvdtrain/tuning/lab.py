"""Takes `tune`'s measurements with the real training step. They share one model, so each shape compiles once."""

import functools
import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.engine.step import Step
from hvdtrain.errors import InputError
from hvdtrain.input.resources import Resources
from hvdtrain.input.training_batches import TrainingBatches
from hvdtrain.runs.job import Job
from hvdtrain.runs.options import JobOptions
from hvdtrain.strategy.loading import table_from_values
from hvdtrain.strategy.table import Table
from hvdtrain.training.building import build_replica
from hvdtrain.training.data_access import open_data
from hvdtrain.training.input_resources import allot_resources
from hvdtrain.training.replica import PhaseExecution, Replica
from hvdtrain.training.stopping import StopRequests
from hvdtrain.training.timing import (
    CACHED_STEPS,
    evaluation_seconds,
    is_cached,
    steady_seconds,
    steps_of,
    timed,
    train_steps,
)
from hvdtrain.training.warm_up import warm_up
from hvdtrain.tuning.measurements import Measurement, Values

_SAVED_BYTES_A_SECOND = 300e6  # checkpoint writing speed, including the checksum
_SCORED_SHARE = 0.3  # a trial's loss is averaged over this final share of its steps
# Tables may differ in these keys and still share a compiled step, because their values arrive with each batch.
_INPUTS_OF_THE_STEP = {"phases", "eval", "weight_decay", "label_smoothing"}


class EngineLab:
    def __init__(self, options: JobOptions, cluster: Cluster, stop: StopRequests, first: Values) -> None:
        """`first` is the table to build the model for."""
        self._options = options
        self._cluster = cluster
        self._stop = stop
        self._first = table_from_values(first)
        if self._first.distills_features:
            raise InputError("`tune` writes tables that learn from labels. docs/unlabelled.md has one for this task.")
        self._fitted: dict[object, PhaseExecution] = {}
        self._resources = Resources()
        self._allotted_for: object = None

    @functools.cached_property
    def _step(self) -> Step:
        with self._cluster.pulse.doing("building the model", slow=True):
            options = replace(self._options, device_cache_gb=0)
            replica, _ = build_replica(self._open(self._first), self._cluster, options, None)
        self._resources = replica.resources
        self._initial_state = replica.learner.state.snapshot()
        return replica.step

    def start(self) -> Measurement:
        setup, step = timed(self._cluster, lambda: self._step)
        saved = sum(tensor.nbytes for tensor in step.learner.state.copy_to_host().values())
        return Measurement(setup=setup, seconds=saved / _SAVED_BYTES_A_SECOND)

    def speed(self, values: Values, seconds: float) -> Measurement:
        cluster = self._cluster
        if cluster.device.is_gpu:
            tf.config.experimental.reset_memory_stats("GPU:0")
        self._allotted_for = None  # so that the first steps find the cache empty
        replica, allotting, compiling = self._replica_for(values)
        phase = replica.job.plan.phases[0]
        steps = range(phase.start_step, phase.end_step)
        fills_cache = is_cached(replica, phase)

        def train(batches: TrainingBatches, count: int) -> None:
            train_steps(replica, steps_of(phase, batches, count), self._stop.leave_if_wanted)

        with closing(replica.batches(steps, endless=True)) as batches:
            starting, _ = timed(cluster, lambda: train(batches, 1))
            first, count = steady_seconds(
                cluster, functools.partial(train, batches), seconds / (3 if fills_cache else 1)
            )
        later = first
        if fills_cache:
            with closing(replica.batches(steps[: min(count, CACHED_STEPS)], endless=True)) as batches:
                train(batches, 1)
                later, _ = steady_seconds(cluster, functools.partial(train, batches), 2 * seconds / 3)
        return Measurement(
            setup=allotting + max(0, starting - first),
            compile=compiling,
            seconds=later,
            first_epoch=first,
            memory=max(cluster.allgather(self._memory())),
            parts=replica.parts_per_slice[0],
        )

    def evaluation(self, values: Values, seconds: float) -> Measurement:
        job = self._open(table_from_values(values))
        unfitted = Replica.of(self._step, job, self._cluster, self._resources, self._options.overlap)
        compiling, replica = self._warm_up(unfitted, job.plan.total_steps)
        weights = replica.learner.state.for_inference
        total = sum(evaluation_seconds(self._cluster, it, weights, seconds)[0] for it in replica.evaluators)
        return Measurement(compile=compiling, seconds=total)

    def trial(self, values: Values) -> Measurement:
        replica, _, _ = self._replica_for(values)
        replica.learner.state.restore(self._initial_state)
        plan = replica.job.plan
        steps = range(plan.total_steps)
        with closing(replica.batches(steps)) as batches:
            work = ((plan.at(step).phase, next(batches)) for step in steps)
            metrics = train_steps(replica, work, self._stop.leave_if_wanted)
        losses = [it["loss"] for it in metrics[-math.ceil(_SCORED_SHARE * len(steps)) :]]
        return Measurement(loss=float(np.mean(losses)) if np.isfinite(losses).all() else None)

    def _open(self, table: Table) -> Job:
        return open_data(table, self._options, self._cluster, self._stop, first_step=0)

    def _replica_for(self, values: Values) -> tuple[Replica, float, float]:
        """Returns a replica for this table, the seconds spent setting up its input, and the seconds spent compiling."""
        step = self._step
        table = table_from_values(values)
        if table.model_dump(exclude=_INPUTS_OF_THE_STEP) != self._first.model_dump(exclude=_INPUTS_OF_THE_STEP):
            raise RuntimeError("this table needs another step than the one that was compiled")
        job = self._open(table.model_copy(update={"eval": table.eval.model_copy(update={"enabled": False})}))
        allotting = self._allot_for(job.table)
        replica = Replica.of(step, job, self._cluster, self._resources, self._options.overlap)
        shapes = [(it.batch_size, it.image_size, it.freeze_backbone, it.patch_dropout) for it in table.phases]
        known = (self._fitted.get(shape, usual) for shape, usual in zip(shapes, replica.phases, strict=True))
        replica = replace(replica, phases=tuple(known))
        if self._fitted.keys() >= set(shapes):
            return replica, allotting, 0
        compiling, replica = self._warm_up(replica, 0)
        self._fitted |= zip(shapes, replica.phases, strict=True)
        return replica, allotting, compiling

    def _allot_for(self, table: Table) -> float:
        """Allocates the input caches for the table, and returns the seconds that this took."""
        inputs = [(phase.image_size, phase.data_dir, phase.has_effects) for phase in table.phases]
        if inputs == self._allotted_for:
            return 0
        self._resources.device_caches.clear()
        # Pretend that each phase has several epochs, because a run with a single epoch gets no cache.
        phases = [it.model_copy(update={"epoch": (2 * n, 2 * n + 2)}) for n, it in enumerate(table.phases)]
        longer = self._open(table.model_copy(update={"phases": tuple(phases)}))
        seconds, self._resources = timed(
            self._cluster, lambda: allot_resources(longer, self._cluster, self._options, 0)
        )
        self._allotted_for = inputs
        return seconds

    def _warm_up(self, replica: Replica, first_step: int) -> tuple[float, Replica]:
        with self._cluster.pulse.doing("compiling", slow=True):
            return timed(self._cluster, lambda: warm_up(replica, first_step, lambda message: None))

    def _memory(self) -> int:
        if self._cluster.device.is_gpu:
            return int(tf.config.experimental.get_memory_info("GPU:0")["peak"])
        return int(psutil.Process().memory_info().rss)
