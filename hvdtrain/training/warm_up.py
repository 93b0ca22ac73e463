"""Runs each shape that is still to come, changing no state. That compiles it, and proves that it fits in memory."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.compile_cache import emptied_on_failure
from hvdtrain.engine.engine import Engine
from hvdtrain.engine.execution import PhaseExecution
from hvdtrain.engine.gradients import Sums
from hvdtrain.errors import InputError
from hvdtrain.input.augmentation import device_effects
from hvdtrain.input.delivery import BATCHES_ON_DEVICE
from hvdtrain.input.training_batches import Batch, step_numbers
from hvdtrain.strategy.micro_batches import MicroBatchRange
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.terminal import warn

Tell = Callable[[str], None]


def warm_up(engine: Engine, first_step: int, tell: Tell, wants_to_stop: Callable[[], bool] = lambda: False) -> None:
    with emptied_on_failure(engine.cluster.device.compile_cache, tf.errors.OpError):
        _connect(engine)
        _name_transport(engine, tell)
        fitted: dict[object, PhaseExecution] = {}
        for phase in engine.job.plan.phases:
            if phase.end_step <= first_step:
                continue
            if any(engine.cluster.allgather(wants_to_stop())):
                return
            settings, index = phase.settings, phase.index
            shape = (settings.batch_size, settings.image_size, settings.freeze_backbone, engine.execution.phases[index])
            if shape not in fitted:
                fitted[shape] = _fit_phase(engine, phase, tell)
            engine.execution = engine.execution.with_phase(index, fitted[shape])
        _fit_evaluation(engine, tell)


def _connect(engine: Engine) -> None:
    """NCCL takes its memory at the first allreduce of each kind, and from outside TensorFlow's pool, which never gives
    any back. So that has to come before the pool has grown."""
    if engine.cluster.sharing_ranks > 1:
        engine.cluster.allgather(None)
        engine.step.connect(_zero_sums(engine))
        engine.step.reduce(_zero_sums(engine)).tally.numpy()


def _name_transport(engine: Engine, tell: Tell) -> None:
    transport, warning = engine.cluster.nccl_transport()
    if transport:
        tell(f"NCCL: {transport}")
    if warning and engine.cluster.rank == 0:
        warn(warning)


def _fit_phase(engine: Engine, phase: PlannedPhase, tell: Tell) -> PhaseExecution:
    """Gives up what changes no result first."""
    table, index, batch_size = engine.job.table, phase.index, phase.settings.batch_size
    how = engine.execution.phases[index]
    while not _fits(engine, functools.partial(_try_alone, engine, phase)):
        problem = f"Phase {index + 1} runs out of memory"
        if any(engine.cluster.allgather(bool(engine.resources.device_caches))):
            engine.resources.device_caches.clear()
            tell(f"{problem}: the images are no longer kept on the device.")
        elif how.overlap and engine.execution.xla:
            how = replace(how, overlap=False)
            tell(f"{problem}: the allreduce no longer overlaps the backward pass, which then needs less.")
        elif how.parts_per_slice < batch_size:
            how = replace(how, parts_per_slice=min(2 * how.parts_per_slice, batch_size))
            tell(
                f"{problem}: splitting each batch of {batch_size} in {how.parts_per_slice} and accumulating. "
                "The global batch is unchanged; batch norm sees the smaller parts."
            )
        else:
            raise InputError(
                f"{table.place('phases', index)}: even one image runs out of memory. "
                "Lower image_size or use a smaller model."
            )
        engine.execution = engine.execution.with_phase(index, how)
    if how.overlap:  # the one graph that holds both the model and collectives
        sample = _sample_of(engine.micro_batches(phase))
        engine.step.overlapped_sums(phase.settings, sample, _blank_batch(engine, phase, sample)).tally.numpy()
    return how


def _try_alone(engine: Engine, phase: PlannedPhase) -> None:
    """With no collective, in which a rank that ran out of memory would leave the others waiting. In their place, it
    holds on to as much memory as their results and the waiting batches take."""
    micro_batches = _sample_of(engine.micro_batches(phase))
    waiting = BATCHES_ON_DEVICE + 2 + engine.batch_norm.batches_kept(phase) if engine.cluster.device.is_gpu else 0
    held: list[object] = [_blank_batch(engine, phase, engine.micro_batches(phase)) for _ in range(waiting)]
    held += [_zero_sums(engine)] if engine.cluster.sharing_ranks > 1 else []
    count = sum(it.size for it in engine.micro_batches(phase))
    if cache := engine.resources.device_caches.get(phase.index):
        cache.warm_up(count, phase.settings.image_size)
    if engine.resources.device_augments:
        device_effects.warm_up(phase.settings, count)
    batch = _blank_batch(engine, phase, micro_batches)
    try:
        sums = engine.step.local_sums(
            phase.settings, micro_batches, batch, engine.execution.phases[phase.index].overlap
        )
        with engine.state.counters_kept():  # a step that is not finite changes only those
            engine.step.update(Sums(sums.gradients, sums.tally * np.nan), batch.rates).numpy()
    except tf.errors.OpError as error:
        # With sync_batch_norm, the other ranks are waiting inside the model.
        if engine.job.table.sync_batch_norm and _is_out_of_memory(error):
            raise InputError(
                f"{engine.job.table.place('phases', phase.index)}: runs out of memory, and sync_batch_norm rules out "
                "accumulation. Give --device_cache_gb 0, lower batch_size and raise ranks, or turn it off."
            ) from error
        raise


def _fit_evaluation(engine: Engine, tell: Tell) -> None:
    batch_size = engine.job.table.eval.batch_size

    def attempt() -> None:
        for evaluator in engine.evaluators:
            evaluator.warm_up(engine.weights_for_use)

    while not _fits(engine, attempt):
        if batch_size == 1:
            raise InputError(f"{engine.job.table.place('eval')}: evaluating even one image runs out of memory.")
        batch_size //= 2
        tell(f"Evaluation runs out of memory: trying batches of {batch_size}.")
        engine.evaluate_in_batches_of(batch_size)


def _fits(engine: Engine, attempt: Callable[[], None]) -> bool:
    try:
        attempt()
    except tf.errors.OpError as error:
        if not _is_out_of_memory(error):
            raise
        return all(engine.cluster.allgather(False))
    return all(engine.cluster.allgather(True))


def _is_out_of_memory(error: tf.errors.OpError) -> bool:
    """XLA's autotuner, and a copy to a full GPU, report it under other codes."""
    signs = ("RESOURCE_EXHAUSTED", "Dst tensor is not initialized")
    return isinstance(error, tf.errors.ResourceExhaustedError) or any(sign in error.message for sign in signs)


def _sample_of(micro_batches: list[MicroBatchRange]) -> list[MicroBatchRange]:
    """Each size once, and at least two where there are several: the second also holds the first's sums."""
    by_size = {micro_batch.size: micro_batch for micro_batch in micro_batches[1:]}
    return micro_batches[:1] + list(by_size.values())


def _blank_batch(engine: Engine, phase: PlannedPhase, micro_batches: list[MicroBatchRange]) -> Batch:
    count, spec, job = sum(micro_batch.size for micro_batch in micro_batches), engine.network.spec, engine.job
    shape = (*phase.settings.image_size, 3) if spec.takes_images else spec.input_shape
    numbers = step_numbers(job.table.seed, job.plan.at(phase.start_step), micro_batches)
    labels, indices = tf.zeros((count, *spec.label_shape), tf.int64), tf.zeros(count, tf.int64)
    return Batch(tf.zeros((count, *shape), engine.network.input_dtype), labels, indices, *map(tf.constant, numbers))


def _zero_sums(engine: Engine) -> Sums:
    return tf.nest.map_structure(lambda spec: tf.zeros(spec.shape), Sums.spec(engine.network.parts))
