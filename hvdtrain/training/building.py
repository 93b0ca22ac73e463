"""Builds the engine's parts from a job's table."""

import functools
import math
from collections.abc import Callable, Mapping

import keras
import numpy as np

from hvdtrain.cluster.connect import Cluster
from hvdtrain.engine import kernels
from hvdtrain.engine.dropout import ScheduledDropout
from hvdtrain.engine.learner import Learner, LossScale, State
from hvdtrain.engine.network import Network, WeightGroups
from hvdtrain.engine.optimizers import RULES, Optimizer
from hvdtrain.engine.step import Step
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.input.augmentation.mixing import Mix
from hvdtrain.input.randomness import ORDER_VERSION
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.teacher import load_teacher
from hvdtrain.runs.checkpoint import Checkpoint
from hvdtrain.runs.job import Job
from hvdtrain.runs.options import JobOptions
from hvdtrain.strategy.micro_batches import parts_per_slice
from hvdtrain.strategy.optimizers import OPTIMIZERS
from hvdtrain.strategy.table import Table
from hvdtrain.tasks.classification import Classification
from hvdtrain.tasks.distillation import Distillation
from hvdtrain.tasks.user_parts import Fingerprints, UserTask, load_loss, try_user_parts
from hvdtrain.training.initial_model import new_model, resumed_model
from hvdtrain.training.input_resources import allot_resources
from hvdtrain.training.replica import Replica
from hvdtrain.training.teacher_features import teacher_features

_FIRST_DYNAMIC_SCALE = 2.0**15


def build_replica(
    job: Job,
    cluster: Cluster,
    options: JobOptions,
    resumed: Checkpoint | None,
    on_progress: Callable[[], None] = lambda: None,
) -> tuple[Replica, Fingerprints]:
    """Returns this rank's replica, and the fingerprints of the user's own parts. All ranks must call it."""
    if resumed and resumed.state.order_version > ORDER_VERSION:
        raise InputError(f"this run uses sample order {resumed.state.order_version}, which needs a newer hvdtrain.")
    earlier_parts = resumed.state.splits if resumed else None
    # Rejects an impossible rank count before the slow work.
    parts_per_slice(job.plan, cluster.sharing_ranks, earlier_parts)
    precision = job.table.precision_on(cluster.device.is_gpu)
    task, targets = teacher_features(job, cluster, on_progress) if job.table.distills_features else (None, {})
    projection = len(task.mean) if task else None
    initial = resumed_model(job, resumed, precision) if resumed else new_model(job, cluster, precision, projection)
    spec, model, tensors = initial
    learner = build_learner(job, cluster, model, spec, tensors, options.bucket_mb, task)
    fingerprints = try_user_parts(job.table, spec, learner.task, learner.xla)
    resources = allot_resources(job, cluster, options, resumed.state.step if resumed else 0)
    resources.targets = targets
    replica = Replica.of(Step(learner), job, cluster, resources, options.overlap, earlier_parts, options.whole_slices)
    return replica, fingerprints


def build_learner(
    job: Job,
    cluster: Cluster,
    model: keras.Model,
    spec: ModelSpec,
    tensors: Mapping[str, np.ndarray],
    bucket_mb: float,
    task: Task | None = None,
) -> Learner:
    """`tensors` are a checkpoint's, or only its `model/` group for a new run."""
    table = job.table
    device = cluster.device
    xla = table.uses_xla(device.is_gpu)
    synchronise = cluster.allreduce if table.sync_batch_norm and cluster.size > 1 else None
    kernels.install(model, spec.name, device, xla, synchronise)
    with table.blaming("layer_decay"):
        groups = WeightGroups.of(model, table.decayed, table.layer_decay)
    network = Network(
        model,
        spec,
        bucket_bytes=bucket_mb * 2**20 if cluster.sums_gradients else math.inf,
        separate_head=bool(table.eval.knn) or any(phase.freeze_backbone for phase in table.phases),
        groups=groups,
    )
    optimizer = build_optimizer(table)
    scaling = loss_scaling(table, table.precision_on(device.is_gpu))
    return Learner(
        network=network,
        state=State(network, optimizer, scaling, tensors),
        task=task or build_task(job, spec, cluster),
        optimizer=optimizer,
        dropout=scheduled_dropout(model, table),
        scaling=scaling,
        slices=job.plan.slices,
        mix_size=len(Mix._fields),
        xla=xla,
        is_on_gpu=device.is_gpu,
    )


def build_optimizer(table: Table) -> Optimizer:
    traits = OPTIMIZERS[table.optimizer]
    # Momentum is scheduled, so it is passed with each step.
    settings = {key: getattr(table, key) for key in traits.keys if key != "momentum"}
    rule = functools.partial(RULES[table.optimizer], **settings)
    return Optimizer(rule, traits.slots, traits.decouples_decay, table.clip_norm, table.ema)


def loss_scaling(table: Table, precision: str) -> LossScale:
    if "fp16" not in (precision, table.compression):
        return LossScale()
    return LossScale(_FIRST_DYNAMIC_SCALE, True) if table.loss_scale == "dynamic" else LossScale(table.loss_scale)


def scheduled_dropout(model: keras.Model, table: Table) -> ScheduledDropout:
    dropout = ScheduledDropout()
    for index, phase in enumerate(table.phases):
        if phase.drop_path:
            with table.blaming("phases", index, "drop_path"):
                dropout.install_drop_path(model, grows_with_depth=table.drop_path_rule == "linear")
        if phase.dropout:
            with table.blaming("phases", index, "dropout"):
                dropout.install_dropout(model)
        if phase.patch_dropout:
            with table.blaming("phases", index, "patch_dropout"):
                dropout.install_patch_dropout(model)
    return dropout


def build_task(job: Job, spec: ModelSpec, cluster: Cluster) -> Task:
    table = job.table
    if table.task:
        with table.blaming("task"):
            return UserTask(table.task, spec.classes, table.task_options)
    with table.blaming("loss"):
        loss = load_loss(table.loss) if ":" in table.loss else table.loss
    weights = class_weights(job)
    if weights is not None and spec.multi_label and callable(loss):
        raise InputError(
            f"{table.place('class_weights')}: on multi-label data, class_weights would have to act inside your loss. "
            "Remove the key, and weigh the classes there."
        )
    mixes = any(phase.mixup or phase.cutmix for phase in table.phases)
    task = Classification(spec.multi_label, loss, weights, table.target_threshold, table.focal_gamma, mixes)
    if not table.teacher:
        return task
    device = cluster.device
    teacher = load_teacher(table.teacher, spec, cluster, table.precision_on(device.is_gpu))
    kernels.install(teacher.model, teacher.spec.name, device, table.uses_xla(device.is_gpu))
    return Distillation(task, teacher, table.teacher_weight, table.teacher_temperature)


def class_weights(job: Job) -> np.ndarray | None:
    """Returns the table's `class_weights` as one number for each class of the data."""
    chosen = job.table.class_weights
    names = job.class_names
    if chosen is None:
        return None
    if isinstance(chosen, str):
        return _balanced(job).astype(np.float32)
    for name in chosen:
        if name not in names:
            place = job.table.place("class_weights", name)
            raise InputError(f"{place}: class_weights: the data has no class {name!r}.{did_you_mean(name, names)}")
    weights = np.array([chosen.get(name, 1) for name in names], np.float32)
    if not weights.any():
        raise InputError(f"{job.table.place('class_weights')}: class_weights are all 0, so nothing would be learned.")
    return weights


def _balanced(job: Job) -> np.ndarray:
    """Returns class weights that give every class the same total weight, and the average image a weight of 1."""
    split = job.training_split(job.plan.phases[0])
    if split is None:
        raise InputError(f"{job.table.place('class_weights')}: synthetic vectors have no class counts to balance.")
    counts = np.bincount(split.labels, minlength=len(job.class_names))
    return split.count / np.count_nonzero(counts) / np.maximum(counts, 1)
