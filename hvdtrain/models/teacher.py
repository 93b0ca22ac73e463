"""Loads the frozen teacher model for distillation."""

from dataclasses import replace
from typing import NamedTuple

import keras
from keras import ops

from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.class_matching import UnmatchedClasses, match_classes
from hvdtrain.errors import InputError
from hvdtrain.models.fingerprint import check_model_unchanged
from hvdtrain.models.pretrained import Pretrained, load_pretrained
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import assign
from hvdtrain.strategy.user_code import require_named_by_user


class Teacher(NamedTuple):
    model: keras.Model  # maps images, normalised as `spec` says, to a logit for each of the student's classes
    spec: ModelSpec
    outputs: list[int]  # the teacher's class index for each of the student's classes
    image_size: tuple[int, int] | None  # the size that the student's crops are resized to; None keeps their size


def load_teacher(source: str, student: ModelSpec, cluster: Cluster, precision: str) -> Teacher:
    """Loads the teacher from `source`, which is anything that `pretrained` accepts.

    Every rank must call this. Rank 0 reads the weights and broadcasts them."""
    found = cluster.broadcast(read_teacher(source, student) if cluster.rank == 0 else None)
    assert found is not None
    if not found.spec.classes:
        raise InputError(f"teacher {source}: has no head. Fine-tune it on these classes first, and name that run.")
    # Runs without `resizes_for_teacher` began without this check. They are exempt, so that they can still resume.
    if student.multi_label and not found.spec.multi_label and student.resizes_for_teacher:
        raise InputError(
            f"teacher {source}: gives each image one class, so its logits are no yes or no for each label of this "
            "multi-label data. Fine-tune it on this data first, and name that run."
        )
    try:
        outputs = match_classes(student.class_names, found.spec.class_names).outputs.tolist()
    except UnmatchedClasses as error:
        raise InputError(f"teacher {source}: {error}") from error
    # A model scores far worse at a size that it was not trained for.
    image_size = found.view.image_size if student.takes_images and student.resizes_for_teacher else None
    spec = replace(found.spec, input_shape=(*image_size, 3) if image_size else student.input_shape)
    model = build_model(spec, precision)
    assign(model, found.tensors, f"teacher {source}")
    logits = model.outputs[0]
    if logits.shape[-1] < spec.classes:  # one logit for two classes
        logits = ops.concatenate([ops.zeros_like(logits), logits], axis=1)
    if outputs != list(range(spec.classes)):
        logits = ops.take(logits, outputs, axis=1)
    model = keras.Model(model.inputs[0], logits, name="teacher")
    model.trainable = False
    return Teacher(model, spec, outputs, image_size)


def read_teacher(source: str, student: ModelSpec | None) -> Pretrained:
    found = load_pretrained(source, student)
    require_named_by_user(found.spec.name, f"teacher {source}", student.name if student else None)
    check_model_unchanged(found.spec, found.fingerprint, f"teacher {source}")
    return found
