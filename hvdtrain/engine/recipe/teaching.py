"""A fixed model scores the student's own crops, for distillation."""

import hashlib
import json
from typing import Any

import tensorflow as tf

from hvdtrain.engine.network import Network
from hvdtrain.engine.objective import mixed
from hvdtrain.engine.state import Weights
from hvdtrain.models.teacher import Teacher
from hvdtrain.models.tensors import tensors_of
from hvdtrain.runs.checkpoint import weights_sha256


class Teaching:
    def __init__(self, teacher: Teacher) -> None:
        tensors = tensors_of(teacher.model)
        self.identity = {"fingerprint": weights_sha256(tensors), **_settings(teacher)}
        self.image_size = teacher.image_size
        self._network = Network(teacher.model, teacher.spec)
        self._weights = Weights.of(self._network, tensors)

    def logits(self, inputs: tf.Tensor, mix: tf.Tensor) -> tf.Tensor:
        """The teacher sees the same mix of pixels as the student, at its own size and under its own normalisation."""
        x = mixed(self._network.normalise(inputs), mix)
        if self.image_size and tuple(x.shape[1:3]) != self.image_size:
            x = _resized(x, self.image_size)
        return tf.cast(self._network.of_normalised(x, *self._weights), tf.float32)


def _settings(teacher: Teacher) -> dict[str, Any]:
    """All but the weights that decides the teacher's answers, as a checkpoint's JSON holds it."""
    spec = teacher.spec.to_json()
    settings = {key: spec[key] for key in ("normalisation", "options", "bn_epsilon")}
    settings["classes"] = hashlib.sha256(json.dumps(teacher.outputs).encode()).hexdigest()
    settings["image_size"] = teacher.image_size
    return json.loads(json.dumps(settings))


def _resized(images: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Bilinear and antialiased, as two matrix products: XLA has no kernel for TensorFlow's antialiased resize."""
    down = _bilinear_matrix(tf.shape(images)[1], size[0])
    across = _bilinear_matrix(tf.shape(images)[2], size[1])
    return tf.einsum("jw,biwc->bijc", across, tf.einsum("ih,bhwc->biwc", down, images))


def _bilinear_matrix(old_size: tf.Tensor, new_size: int) -> tf.Tensor:
    stride = tf.cast(old_size, tf.float32) / new_size
    centres = (tf.range(new_size, dtype=tf.float32)[:, None] + 0.5) * stride - 0.5
    distances = tf.abs(centres - tf.cast(tf.range(old_size), tf.float32))
    weights = tf.nn.relu(1 - distances / tf.maximum(stride, 1.0))
    return weights / tf.reduce_sum(weights, axis=1, keepdims=True)
