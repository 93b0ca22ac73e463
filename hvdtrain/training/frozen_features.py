"""Computes a frozen backbone's output once for each image, so that the steps of a phase run only the head."""

from dataclasses import replace
from itertools import takewhile

import numpy as np
import tensorflow as tf

from hvdtrain.compiling import compiled, graph
from hvdtrain.datasets.shards.splits import Split
from hvdtrain.input.decoding import draw_crop, shrinks_for
from hvdtrain.strategy.plan import FEATURE_BYTES, PlannedPhase
from hvdtrain.tasks.features import map_batches
from hvdtrain.training.replica import Replica

_IMAGES_A_CALL = 16  # the same on any number of ranks, so that the features are too


def with_frozen_features(replica: Replica, first_step: int) -> Replica:
    """Returns a replica with the features of each phase that can use them. All ranks must call it.

    Only the phases at the start of a run can, because until they end the backbone is the same in every checkpoint."""
    table = replica.job.table
    if table.teacher or table.task:  # these may look at the images
        return replica
    features = {}
    for phase in takewhile(lambda it: it.settings.freeze_backbone, replica.job.plan.phases):
        settings = phase.settings
        split = replica.job.training_split(phase)
        is_repeated = (phase.end_step - phase.start_step) * phase.global_batch > phase.images
        if not (split and is_repeated) or phase.end_step <= first_step or settings.augments:
            continue
        if (found := _features(replica, phase, split)) is not None:
            features[phase.index] = tf.identity(found)
    return replace(replica, resources=replace(replica.resources, features=features))


def _features(replica: Replica, phase: PlannedPhase, split: Split) -> np.ndarray | None:
    """Returns a row for each image of the split, or None if the rows would take too much memory."""
    learner = replica.learner
    network = learner.network
    size = phase.settings.image_size
    shape = network.segments[-1].input_shape
    if None in shape or 4 * split.count * np.prod(shape) > FEATURE_BYTES:
        return None

    def backbone(images: tf.Tensor) -> tf.Tensor:
        return tf.cast(network.of_normalised(network.normalise(images), *learner.state.model, stop=-1), tf.float32)

    def pixels(start: int) -> np.ndarray:
        indices = np.arange(start, start + _IMAGES_A_CALL) % split.count
        sizes = split.sizes[indices]
        images = np.empty((len(indices), *size, 3), np.uint8)
        for jpeg, whole, shrink, out in zip(
            split.read(indices), sizes.tolist(), shrinks_for(sizes, size).tolist(), images, strict=True
        ):
            draw_crop(jpeg, [0, 0, *whole], shrink, 0, out)
        return images

    run = compiled(backbone, "backbone") if learner.xla else graph(backbone)
    starts = range(0, split.count, _IMAGES_A_CALL)
    rows = map_batches(replica.cluster, starts, pixels, lambda images: run(tf.constant(images)).numpy())
    return np.concatenate(list(rows))[: split.count]
