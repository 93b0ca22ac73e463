"""Knowledge distillation (Hinton et al. 2015): the student also learns a frozen teacher's outputs on the same crops."""

import hashlib
import json
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.datasets.images import decode_rgb
from hvdtrain.datasets.shards.splits import Split
from hvdtrain.engine.batch import MicroBatch
from hvdtrain.engine.learner import Weights
from hvdtrain.engine.network import Network
from hvdtrain.engine.task import Task
from hvdtrain.input.augmentation.mixing import Mix
from hvdtrain.input.views import crop_and_resize
from hvdtrain.models.teacher import Teacher
from hvdtrain.models.tensors import tensors_of
from hvdtrain.runs.checkpoint import weights_sha256
from hvdtrain.strategy.table import View
from hvdtrain.tasks.classification import Classification, class_logits, mixed

_SCORED_IMAGES = 128  # enough to estimate the teacher's accuracy to within about 4 points
_SCORED_BATCH = 16


class Distillation(Task):
    def __init__(self, student: Classification, teacher: Teacher, weight: float, temperature: float) -> None:
        """`weight` is the teacher's share of the loss."""
        tensors = tensors_of(teacher.model)
        self.identity = {"fingerprint": weights_sha256(tensors), **_settings(teacher)}
        self._student = student
        self._weight = weight
        self._temperature = temperature
        self._image_size = teacher.image_size
        self._network = Network(teacher.model, teacher.spec)
        self._weights = Weights.of(self._network, tensors)

    def frozen_outputs(self, batch: MicroBatch) -> list[tf.Tensor]:
        return [self.teachers_logits(batch.inputs, batch.mix)]

    def model_inputs(self, normalised: tf.Tensor, batch: MicroBatch) -> tf.Tensor:
        return self._student.model_inputs(normalised, batch)

    def loss(self, outputs: tf.Tensor, batch: MicroBatch, *frozen_outputs: tf.Tensor) -> tf.Tensor:
        (teachers_logits,) = frozen_outputs
        distilled = divergence(class_logits(outputs), teachers_logits, self._temperature, self._student)
        return (1 - self._weight) * self._student.loss(outputs, batch) + self._weight * distilled

    def metrics(self, outputs: tf.Tensor, batch: MicroBatch) -> dict[str, tf.Tensor]:
        return self._student.metrics(outputs, batch)

    def teachers_logits(self, inputs: tf.Tensor, mix: tf.Tensor) -> tf.Tensor:
        """Runs the teacher on the student's mixed images, at the teacher's image size and with its normalisation."""
        x = mixed(self._network.normalise(inputs), mix)
        if self._image_size and tuple(x.shape[1:3]) != self._image_size:
            x = _resized(x, self._image_size)
        return tf.cast(self._network.of_normalised(x, *self._weights), tf.float32)

    def describe_teacher(self, split: Split, size: tuple[int, int], xla: bool) -> str:
        """Returns a line that reports the teacher's top-1 accuracy on some training images.

        This is worth checking because the student also learns the teacher's mistakes."""
        view = View(image_size=size, crop="center", crop_fraction=1)
        indices = np.arange(min(split.count, _SCORED_IMAGES))
        crops = np.stack([crop_and_resize(view, decode_rgb(jpeg), size) for jpeg in split.read(indices)])
        teacher = tf.function(self.teachers_logits, jit_compile=xla, autograph=False)
        unmixed = tf.constant(Mix(), tf.float32)
        logits = [teacher(tf.constant(crops[at : at + _SCORED_BATCH]), unmixed) for at in indices[::_SCORED_BATCH]]
        answers = np.concatenate(logits).argmax(axis=1)
        targets = split.targets(indices)
        top1 = np.mean(targets[indices, answers] if split.is_multi_label else targets == answers)
        line = f"The teacher has {top1:.0%} top-1 on {len(indices)} training images of {size[0]}x{size[1]} px"
        if (own := self._image_size) and own != size:
            line += f", scaled to its own {own[0]}x{own[1]}"
        if top1 < 0.5:
            line += ". Most of what it teaches is wrong: fine-tune it on this data at this size, and name that run"
        return line + "."


def divergence(logits: tf.Tensor, teachers_logits: tf.Tensor, temperature: float, task: Classification) -> tf.Tensor:
    """Returns each sample's KL divergence from the teacher, with both outputs softened by the temperature.

    Multiplying by the squared temperature keeps the gradient's magnitude the same at every temperature."""
    pair = [logits / temperature, tf.stop_gradient(teachers_logits) / temperature]
    if task.multi_label:
        pair = [tf.stack([it, tf.zeros_like(it)], axis=-1) for it in pair]
    student, teacher = map(tf.nn.log_softmax, pair)
    divergences = temperature**2 * tf.reduce_sum(tf.exp(teacher) * (teacher - student), axis=-1)
    return task.over_classes(divergences) if task.multi_label else divergences


def _settings(teacher: Teacher) -> dict[str, Any]:
    """Returns the settings that determine the teacher's outputs, besides its weights.

    They are in the form that a checkpoint's JSON stores."""
    spec = teacher.spec.to_json()
    settings = {key: spec[key] for key in ("normalisation", "options", "bn_epsilon")}
    settings["classes"] = hashlib.sha256(json.dumps(teacher.outputs).encode()).hexdigest()
    settings["image_size"] = teacher.image_size
    return json.loads(json.dumps(settings))


def _resized(images: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Resizes with an antialiased bilinear filter, as two matrix products. XLA cannot compile TensorFlow's resize."""
    down = _bilinear_matrix(tf.shape(images)[1], size[0])
    across = _bilinear_matrix(tf.shape(images)[2], size[1])
    return tf.einsum("jw,biwc->bijc", across, tf.einsum("ih,bhwc->biwc", down, images))


def _bilinear_matrix(old_size: tf.Tensor, new_size: int) -> tf.Tensor:
    stride = tf.cast(old_size, tf.float32) / new_size
    centres = (tf.range(new_size, dtype=tf.float32)[:, None] + 0.5) * stride - 0.5
    distances = tf.abs(centres - tf.cast(tf.range(old_size), tf.float32))
    weights = tf.nn.relu(1 - distances / tf.maximum(stride, 1.0))
    return weights / tf.reduce_sum(weights, axis=1, keepdims=True)
