"""Training without labels: the student learns the direction of a frozen teacher's features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.engine.batch import MicroBatch
from hvdtrain.engine.task import Task


@dataclass(frozen=True, eq=False)
class FeatureDistillation(Task):
    """The batch's `labels` are the teacher's features, of unit length."""

    mean: np.ndarray  # of the teacher's features. What all images share would otherwise dominate the cosine
    identity: dict[str, Any]  # what determines the teacher's features

    def loss(self, outputs: tf.Tensor, batch: MicroBatch, *frozen_outputs: tf.Tensor) -> tf.Tensor:
        targets = tf.math.l2_normalize(batch.labels - self.mean, axis=1)
        # The floor keeps the gradient finite for a head that starts at zero.
        return 1 - tf.reduce_sum(targets * tf.math.l2_normalize(outputs, axis=1, epsilon=1e-4), axis=1)
