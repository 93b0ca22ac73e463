"""The part of `hvdtrain doctor --gpu_check` that runs on each rank: trains on synthetic images and checks results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.devices import Device
from hvdtrain.engine.batch import Batch
from hvdtrain.engine.step import Step
from hvdtrain.input.resources import Resources
from hvdtrain.input.training_batches import step_inputs
from hvdtrain.runs.checkpoint import weights_sha256
from hvdtrain.runs.job import Job
from hvdtrain.runs.options import JobOptions
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.plan import Plan
from hvdtrain.terminal import say
from hvdtrain.training.building import build_learner
from hvdtrain.training.initial_model import new_model
from hvdtrain.training.replica import Replica
from hvdtrain.training.timing import timed, train_steps
from hvdtrain.training.warm_up import warm_up

_STEPS = 30
_UNTIMED_STEPS = 5
# The ViT uses LAMB, whose update has the most reductions and so is the most likely to differ between ranks.
_RESNET = {"model": "resnet50", "optimizer": "nesterov", "every_phase": {"lr": 0.01}}
_VIT = {"model": "vit_s16", "optimizer": "lamb", "every_phase": {"lr": 0.003}}
_ON_GPU = [(_RESNET, 64, 128), (_VIT, 64, 128)]  # a table, the batch size and the image size
_ON_CPU = [(_RESNET | {"model": "resnet8"}, 8, 16), (_VIT | {"model_options": {"depth": 1}}, 8, 32)]


def check_training(cluster: Cluster) -> list[dict[str, Any]]:
    """Returns each model's findings, which are the same on every rank. On a CPU, the check uses small models."""
    return [_check_model(cluster, *trial) for trial in (_ON_GPU if cluster.device.is_gpu else _ON_CPU)]


def _check_model(cluster: Cluster, settings: dict[str, Any], batch_size: int, image_size: int) -> dict[str, Any]:
    def tell(message: str) -> None:
        if cluster.rank == 0:
            say(message)

    tell(f"Compiling and training {settings['model']}")
    phases = [{"epoch": [0, 1], "batch_size": batch_size, "image_size": image_size}]
    table = settings | {"phases": phases, "loss_scale": 1024}
    replica = warm_up(replica_without_data(table | {"precision": "fp16", "xla": True}, cluster), 0, tell)
    with tf.device("/CPU:0"):
        # If a batch was split to fit in memory, batch norm sees each part separately. So the reference must split it
        # the same way.
        alone = Cluster(Device(False, cluster.device.cores))
        reference = replica_without_data(table | {"precision": "fp32", "xla": False}, alone, replica.parts_per_slice)
        expected = _gradients(reference, made_up_batch(reference, cluster.rank))
    batch = made_up_batch(replica, cluster.rank)
    error, tensor = _worst_error(_gradients(replica, batch), expected)
    step = (replica.job.plan.phases[0], batch)
    first = train_steps(replica, [step] * _UNTIMED_STEPS)
    seconds, rest = timed(cluster, lambda: train_steps(replica, [step] * (_STEPS - _UNTIMED_STEPS)))
    own = {
        "host": cluster.host,
        "gradient_error": error,
        "worst_tensor": tensor,
        "weights_sha256": weights_sha256(replica.learner.state.copy_to_host()),
    }
    return {
        "model": settings["model"],
        "batch_size": batch_size,
        "image_size": image_size,
        "images_per_second": cluster.size * batch_size * len(rest) / seconds,
        "first_loss": _finite_or_none(first[0]["loss"]),
        "last_loss": _finite_or_none(rest[-1]["loss"]),
        "ranks": cluster.allgather(own),
    }


def replica_without_data(
    settings: dict[str, Any], cluster: Cluster, parts_per_slice: list[int] | None = None
) -> Replica:
    table = stored_table(settings | {"ranks": cluster.size, "eval": {"enabled": False}})
    job = Job(Plan(table, _STEPS * cluster.size * table.phases[0].batch_size), {})
    spec, model, tensors = new_model(job, cluster, table.precision_on(cluster.device.is_gpu))
    # Weights that start at zero would make most gradients zero, and hide the kernels that compute them.
    random = np.random.default_rng(0)
    for name, tensor in sorted(tensors.items()):
        if not tensor.any():
            tensors[name] = random.normal(0, 0.05, tensor.shape).astype(np.float32)
    learner = build_learner(job, cluster, model, spec, tensors, JobOptions.bucket_mb)
    return Replica.of(Step(learner), job, cluster, Resources(), earlier_parts=parts_per_slice)


def made_up_batch(replica: Replica, rank: int = 0) -> Batch:
    """Returns blocky noise, which is a little brighter in the second of two classes."""
    at = replica.job.plan.at(0)
    count = at.phase.settings.batch_size
    blocks = at.phase.settings.image_size[0] // 4
    labels = np.arange(count) % 2
    noise = np.random.default_rng(rank).integers(200, size=(count, blocks, blocks, 3))
    images = (noise + 50 * labels[:, None, None, None]).astype(np.uint8).repeat(4, axis=1).repeat(4, axis=2)
    others = step_inputs(replica.job.table, at, replica.micro_batches(at.phase))
    return Batch(*map(tf.identity, (images, labels, np.arange(count), *others)))


def _gradients(replica: Replica, batch: Batch) -> dict[str, np.ndarray]:
    sums = replica.step.local_sums(batch, replica.share(replica.job.plan.phases[0]))
    named: dict[str, np.ndarray] = {}
    for segment, gradient in zip(replica.learner.network.segments, sums.gradients, strict=True):
        named |= segment.weights.unpack(gradient.numpy() / replica.learner.scaling.initial)
    return named


def _worst_error(gradients: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> tuple[float | None, str]:
    """Returns the largest relative error of any tensor's gradient, and that tensor's name.

    A gradient near zero is mostly rounding error, so its error is measured relative to the median gradient norm."""
    norms = {name: float(np.linalg.norm(gradient)) for name, gradient in expected.items()}
    floor = np.median(list(norms.values()))
    errors = [np.linalg.norm(gradients[name] - expected[name]) / max(norm, floor) for name, norm in norms.items()]
    worst = int(np.argmax(errors))  # argmax picks a NaN first
    return _finite_or_none(errors[worst]), list(norms)[worst]


def _finite_or_none(number: float) -> float | None:
    """Returns None in place of NaN or infinity, which JSON cannot represent."""
    return float(number) if np.isfinite(number) else None
