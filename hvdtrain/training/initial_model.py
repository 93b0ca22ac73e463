"""Builds the model that a job starts with, from a checkpoint or from new weights made on rank 0."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import cv2
import keras
import numpy as np

from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.images import decode_rgb
from hvdtrain.datasets.shards.splits import Split
from hvdtrain.input.randomness import shuffled
from hvdtrain.models.applications import application_names, application_normalisation
from hvdtrain.models.pretrained import load_pretrained, spec_for_weights, transplant
from hvdtrain.models.registry import build_model, check_image_sizes
from hvdtrain.models.spec import ModelSpec, Normalisation
from hvdtrain.models.tensors import tensors_of
from hvdtrain.models.whitening import WHITENING, whitening_kernel
from hvdtrain.runs.checkpoint import Checkpoint
from hvdtrain.runs.job import Job
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.model_names import FROM_WEIGHTS, canonical_name
from hvdtrain.strategy.overrides import with_model_of_weights
from hvdtrain.strategy.pixel_scale import rescaled_statistics
from hvdtrain.strategy.table import Table
from hvdtrain.strategy.user_code import require_named_by_user

_IMAGES_FOR_THE_MEAN = 2000
_PIXELS_FOR_WHITENING = 2**20


class InitialModel(NamedTuple):
    spec: ModelSpec
    model: keras.Model
    tensors: dict[str, np.ndarray]  # as in a checkpoint


def settle_model(table: Table, cluster: Cluster, resumed: Checkpoint | None) -> Table:
    """Fills in the table's model if the table leaves the choice to the pretrained weights.

    A resumed run takes the model from its checkpoint, so it does not need to read the pretrained weights."""
    choice = None
    if table.model == FROM_WEIGHTS and table.pretrained and cluster.rank == 0:
        if resumed:
            stored = stored_table(resumed.state.table)
            require_named_by_user(stored.model, "the run to resume")
            choice = stored.model, stored.eval.view()
        else:
            pretrained = load_pretrained(table.pretrained)
            choice = pretrained.spec.name, pretrained.view
    choice = cluster.broadcast(choice)
    return with_model_of_weights(table, *choice) if choice and table.model == FROM_WEIGHTS else table


def resumed_model(job: Job, checkpoint: Checkpoint, precision: str) -> InitialModel:
    spec = replace(ModelSpec.from_json(checkpoint.state.model), input_shape=_input_shape(job))
    require_named_by_user(spec.name, "the run to resume", job.table.model)
    check_image_sizes(spec, job.table.image_sizes())
    model = build_model(spec, precision)
    # A joining rank gets its tensors only once it has compiled.
    tensors = checkpoint.tensors or {f"model/{name}": tensor for name, tensor in tensors_of(model).items()}
    return InitialModel(spec, model, tensors)


def new_model(job: Job, cluster: Cluster, precision: str, projection: int | None = None) -> InitialModel:
    table = job.table
    spec = ModelSpec(
        canonical_name(table.model),
        job.class_names,
        _input_shape(job),
        options=table.model_options,
        embedding=table.embedding,
        blur_pool=table.blur_pool,
        bn_momentum=table.bn_momentum,
        multi_label=job.is_multi_label,
        white=job.white,
        resizes_for_teacher=True,
        projection=projection,
    )
    if spec.name in application_names():  # some of these models scale their input themselves
        spec = replace(spec, normalisation=application_normalisation(spec.name))
    pretrained = None
    if cluster.rank == 0:
        if table.pretrained:
            pretrained = load_pretrained(table.pretrained, spec)
            spec = spec_for_weights(spec, pretrained)
        spec = replace(spec, normalisation=_normalisation(job, spec.normalisation))
    spec = cluster.broadcast(spec)
    check_image_sizes(spec, table.image_sizes())
    model = build_model(spec, precision, table.seed, table)
    weights = None
    if cluster.rank == 0:
        weights = transplant(pretrained, model, spec) if pretrained else _whitened(tensors_of(model), job, spec)
    return InitialModel(spec, model, {f"model/{name}": tensor for name, tensor in cluster.broadcast(weights).items()})


def _whitened(tensors: dict[str, np.ndarray], job: Job, spec: ModelSpec) -> dict[str, np.ndarray]:
    """Fits the model's whitening layer, if it has one, to training images at the first phase's size."""
    name = f"{WHITENING}/kernel"
    phase = job.plan.phases[0]
    if name not in tensors or (split := job.training_split(phase)) is None:
        return tensors
    height, width = phase.settings.image_size
    jpegs = _sample(split, -(-_PIXELS_FOR_WHITENING // (height * width)))
    images = np.stack([cv2.resize(decode_rgb(it), (width, height), interpolation=cv2.INTER_AREA) for it in jpegs])
    normalised = (images - spec.normalisation.mean) / spec.normalisation.std
    return tensors | {name: whitening_kernel(normalised, tensors[name].shape)}


def _input_shape(job: Job) -> tuple[int | None, ...]:
    if job.table.synthetic:
        return (job.table.synthetic.features,)
    sizes = job.table.image_sizes()
    has_rectangles = any(view.crop == "rect" for view in job.table.views())
    return (*sizes[0], 3) if len(sizes) == 1 and not has_rectangles else (None, None, 3)


def _normalisation(job: Job, default: Normalisation) -> Normalisation:
    table = job.table.model_copy(update=rescaled_statistics(job.table))
    mean = table.mean
    split = job.training_split(job.plan.phases[0])
    if mean == "data":
        assert split is not None
        return replace(default, mean=_channel_means(split), std=table.std or default.std)
    return replace(default, mean=mean or default.mean, std=table.std or default.std)


def _channel_means(split: Split) -> tuple[float, ...]:
    means = [decode_rgb(jpeg).mean(axis=(0, 1)) for jpeg in _sample(split, _IMAGES_FOR_THE_MEAN)]
    return tuple(np.mean(means, axis=0).round(2).tolist())


def _sample(split: Split, count: int) -> Iterable[bytes]:
    return split.read(shuffled(0, 0, np.arange(min(split.count, count)), split.count))
