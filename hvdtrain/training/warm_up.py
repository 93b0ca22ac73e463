"""Runs each remaining input shape once without changing state, to compile it and check that it fits in memory."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.compile_cache import emptied_on_failure
from hvdtrain.engine.allreduce import Sums
from hvdtrain.engine.batch import Batch
from hvdtrain.errors import InputError
from hvdtrain.input.augmentation import device_effects
from hvdtrain.input.delivery import BATCHES_ON_DEVICE
from hvdtrain.input.training_batches import step_inputs
from hvdtrain.strategy.micro_batches import MicroBatchRange
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.terminal import warn
from hvdtrain.training.precise_bn import batches_kept
from hvdtrain.training.replica import PhaseExecution, Replica

Tell = Callable[[str], None]


def warm_up(
    replica: Replica, first_step: int, tell: Tell, wants_to_stop: Callable[[], bool] = lambda: False
) -> Replica:
    """Returns a replica adjusted so that every phase and evaluation fits in memory. All ranks must call it."""
    with emptied_on_failure(replica.cluster.device.compile_cache, tf.errors.OpError):
        _connect(replica, tell)
        fitted: dict[object, PhaseExecution] = {}
        for phase in replica.job.plan.phases:
            if phase.end_step <= first_step:
                continue
            if replica.cluster.any_rank(wants_to_stop()):
                return replica
            settings = phase.settings
            shape = (
                settings.batch_size,
                settings.image_size,
                replica.share(phase).variant,
                replica.phases[phase.index],
            )
            if shape not in fitted:
                fitted[shape] = _fit_phase(replica, phase, tell)
            replica = replica.with_phase(phase.index, fitted[shape])
        return _fit_evaluation(replica, tell)


def _connect(replica: Replica, tell: Tell) -> None:
    """Runs the first allreduces, and reports which transport NCCL uses.

    NCCL allocates its memory at this point, outside TensorFlow's memory pool. The pool never releases memory, so this
    must run before the pool has grown."""
    if replica.allreduce:
        replica.cluster.barrier()
        replica.allreduce.connect(replica.learner.zero_sums())
    transport, warning = replica.cluster.nccl_transport()
    if transport:
        tell(f"NCCL: {transport}")
    if warning and replica.cluster.rank == 0:
        warn(warning)


def _fit_phase(replica: Replica, phase: PlannedPhase, tell: Tell) -> PhaseExecution:
    """Finds a way to run the phase that fits in memory on all ranks. It first tries savings that change no result."""
    cluster = replica.cluster
    batch_size = phase.settings.batch_size
    execution = replica.phases[phase.index]
    while cluster.any_rank(_runs_out_of_memory(_try_step, replica, phase)):
        problem = f"Phase {phase.index + 1} runs out of memory"
        if cluster.any_rank(replica.resources.device_caches):
            replica.resources.device_caches.clear()
            tell(f"{problem}: the images are no longer kept on the device.")
        elif execution.overlap and replica.learner.xla:
            execution = replace(execution, overlap=False)
            tell(f"{problem}: the allreduce no longer overlaps the backward pass, which then needs less.")
        elif execution.parts_per_slice < batch_size:
            execution = replace(execution, parts_per_slice=min(2 * execution.parts_per_slice, batch_size))
            tell(
                f"{problem}: splitting each batch of {batch_size} in {execution.parts_per_slice} and accumulating. "
                "The global batch is unchanged; batch norm sees the smaller parts."
            )
        else:
            raise InputError(
                f"{replica.job.table.place('phases', phase.index)}: even one image runs out of memory. "
                "Lower image_size or use a smaller model."
            )
        replica = replica.with_phase(phase.index, execution)
    # This is the only graph that contains both the model and collectives.
    if replica.share(phase).overlap and replica.allreduce:
        sample = _sample_of(replica.micro_batches(phase))
        share = replica.share(phase, sample)
        replica.step.overlapped_sums(_blank_batch(replica, phase, sample), share, replica.allreduce).metrics.numpy()
    return execution


def _try_step(replica: Replica, phase: PlannedPhase) -> None:
    """Runs a trial step without collectives, where a rank that ran out of memory would leave the others waiting.

    To be realistic, it holds as much extra memory as the collectives' results and the prefetched batches would take."""
    micro_batches = replica.micro_batches(phase)
    state = replica.learner.state
    waiting = BATCHES_ON_DEVICE + 2 + batches_kept(replica, phase) if replica.cluster.device.is_gpu else 0
    held: list[object] = [_blank_batch(replica, phase, micro_batches) for _ in range(waiting)]
    held += [replica.learner.zero_sums()] if replica.allreduce else []
    count = sum(micro_batch.size for micro_batch in micro_batches)
    if cache := replica.resources.device_caches.get(phase.index):
        cache.warm_up(count, phase.settings.image_size)
    if replica.resources.device_augments:
        device_effects.warm_up(phase.settings, count)
    sample = _sample_of(micro_batches)
    batch = _blank_batch(replica, phase, sample)
    # The NaN below makes the update skip the step, which changes only these.
    counters = state.snapshot(counters_only=True)
    try:
        sums = replica.step.local_sums(batch, replica.share(phase, sample))
        replica.step.update(Sums(sums.gradients, sums.metrics * np.nan), batch).numpy()
    except tf.errors.OpError as error:
        # With sync_batch_norm, the other ranks are waiting inside the model.
        if replica.job.table.sync_batch_norm and _is_out_of_memory(error):
            raise InputError(
                f"{replica.job.table.place('phases', phase.index)}: runs out of memory, and sync_batch_norm rules out "
                "accumulation. Give --device_cache_gb 0, lower batch_size and raise ranks, or turn it off."
            ) from error
        raise
    state.restore(counters)


def _fit_evaluation(replica: Replica, tell: Tell) -> Replica:
    while replica.cluster.any_rank(_runs_out_of_memory(_try_evaluation, replica)):
        if replica.evaluation_batch_size == 1:
            raise InputError(f"{replica.job.table.place('eval')}: evaluating even one image runs out of memory.")
        replica = replace(replica, evaluation_batch_size=replica.evaluation_batch_size // 2)
        tell(f"Evaluation runs out of memory: trying batches of {replica.evaluation_batch_size}.")
    return replica


def _try_evaluation(replica: Replica) -> None:
    for evaluator in replica.evaluators:
        evaluator.warm_up(replica.learner.state.for_inference)


def _runs_out_of_memory(attempt: Callable[..., None], *arguments: object) -> bool:
    try:
        attempt(*arguments)
    except tf.errors.OpError as error:
        if not _is_out_of_memory(error):
            raise
        return True
    return False


def _is_out_of_memory(error: tf.errors.OpError) -> bool:
    """Returns whether the error means out of memory. XLA's autotuner and a copy to a full GPU use other error codes."""
    signs = ("RESOURCE_EXHAUSTED", "Dst tensor is not initialized")
    return isinstance(error, tf.errors.ResourceExhaustedError) or any(sign in error.message for sign in signs)


def _sample_of(micro_batches: list[MicroBatchRange]) -> list[MicroBatchRange]:
    """Returns the first micro-batch, and one of each size among the rest.

    At least two are kept if there are several, because the second runs while the first one's sums are still in
    memory."""
    by_size = {(it.size, it.cut_from): it for it in micro_batches[1:]}
    return micro_batches[:1] + list(by_size.values())


def _blank_batch(replica: Replica, phase: PlannedPhase, micro_batches: list[MicroBatchRange]) -> Batch:
    network = replica.learner.network
    count = sum(micro_batch.size for micro_batch in micro_batches)
    shape = (*phase.settings.image_size, 3) if network.spec.takes_images else network.spec.input_shape
    inputs = tf.zeros((count, *shape), network.input_dtype)
    if (features := replica.resources.features.get(phase.index)) is not None:
        inputs = tf.zeros((count, *features.shape[1:]))
    labels = tf.zeros((count, *network.spec.target_shape), network.target_dtype)
    others = step_inputs(replica.job.table, replica.job.plan.at(phase.start_step), micro_batches)
    return Batch(inputs, labels, tf.zeros(count, tf.int64), *map(tf.constant, others))
