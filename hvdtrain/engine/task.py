"""The interface for training objectives. Importing this module does not import TensorFlow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tensorflow as tf

    from hvdtrain.engine.batch import MicroBatch


class Task(ABC):
    """The objective of training. Its methods are traced into the step, so they must use TensorFlow's operations.

    A task keeps no state between steps. It draws random numbers with `tf.random.stateless_*` from `batch.seed`, so that
    a resumed run draws the same ones."""

    def frozen_outputs(self, batch: MicroBatch) -> list[tf.Tensor]:
        """Returns what the loss needs from models that are not trained, such as a teacher's logits."""
        return []

    def model_inputs(self, normalised: tf.Tensor, batch: MicroBatch) -> tf.Tensor:
        """Returns what the model sees, given the normalised float32 images."""
        return normalised

    @abstractmethod
    def loss(self, outputs: tf.Tensor, batch: MicroBatch, *frozen_outputs: tf.Tensor) -> tf.Tensor:
        """Returns one loss for each sample, given the model's float32 outputs."""

    def metrics(self, outputs: tf.Tensor, batch: MicroBatch) -> dict[str, tf.Tensor]:
        """Returns each metric's per-sample values, by name.

        The log records each metric's mean over the global batch."""
        return {}
