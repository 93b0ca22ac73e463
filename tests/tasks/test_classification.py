"""The losses against Keras's and TensorFlow's. tests/engine/test_against_timm.py has PyTorch's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, rel_entr, softmax

from hvdtrain.engine.batch import Hyperparameters, MicroBatch
from hvdtrain.input.augmentation.mixing import Mix
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.teacher import Teacher
from hvdtrain.strategy.loading import stored_table
from hvdtrain.tasks.classification import Classification, label_ranks
from hvdtrain.tasks.distillation import Distillation
from tests.jobs import small_table

RANDOM = np.random.default_rng(0)
LOGITS, TEACHERS = 3 * RANDOM.normal(size=(2, 6, 5)).astype(np.float32)
LABELS = np.array([0, 1, 2, 3, 4, 1], np.int32)
SEVERAL = (RANDOM.random((6, 5)) < 0.4).astype(np.int32)
WEIGHTS = np.float32([1, 2, 0, 0.5, 30])


def loss_of(labels=LABELS, mixup_lambda=1.0, weights=None, teachers=None, logits=LOGITS, **keys):
    table = stored_table(small_table(**keys))
    task = Classification(labels.ndim == 2, table.loss, weights, table.target_threshold, table.focal_gamma)
    hyperparameters = Hyperparameters(0, 0, 0, table.label_smoothing, 0, 0, len(labels))
    batch = MicroBatch(
        None, tf.constant(labels), None, np.float32(Mix(mixup_lambda)), np.float32(hyperparameters), None
    )
    if teachers is None:
        return task.loss(tf.convert_to_tensor(logits), batch)
    spec = ModelSpec("tests.user_models:small", tuple("abcde"))
    teacher = Teacher(model=build_model(spec), spec=spec, outputs=[], image_size=None)
    distillation = Distillation(task, teacher, table.teacher_weight, table.teacher_temperature)
    return distillation.loss(tf.convert_to_tensor(logits), batch, tf.constant(teachers))


def test_focal_loss_matches_keras_for_one_label_and_for_several():
    one = keras.losses.categorical_focal_crossentropy(np.eye(5)[LABELS], LOGITS, 1, 1.5, True, label_smoothing=0.1)
    np.testing.assert_allclose(loss_of(loss="focal", focal_gamma=1.5, label_smoothing=0.1), one, 1e-4)
    several = 5 * keras.losses.binary_focal_crossentropy(np.float32(SEVERAL), LOGITS, from_logits=True)
    np.testing.assert_allclose(loss_of(SEVERAL, loss="focal"), several, 1e-4)


def test_focal_loss_has_a_finite_gradient_for_a_certain_answer():
    logits = tf.Variable(200 * np.eye(5, dtype=np.float32)[LABELS])
    with tf.GradientTape() as tape:
        loss = loss_of(logits=logits, loss="focal", focal_gamma=0.5)
    assert np.isfinite(tape.gradient(loss, logits)).all()


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_smoothing_mixing_and_class_weights_match_keras(weights):
    own, partner = (
        keras.losses.categorical_crossentropy(np.eye(5)[it], LOGITS, from_logits=True, label_smoothing=0.1).numpy()
        * (1 if weights is None else weights[it])
        for it in (LABELS, LABELS[::-1])
    )
    np.testing.assert_allclose(loss_of(LABELS, 0.3, weights, label_smoothing=0.1), 0.3 * own + 0.7 * partner, 1e-5)


def test_smoothing_does_not_turn_a_common_image_towards_a_heavy_class():
    logits = tf.Variable(tf.zeros((6, 5)))
    with tf.GradientTape() as tape:
        loss = loss_of(weights=np.float32([0.2, 1, 1, 1, 60]), logits=logits, label_smoothing=0.1)
    assert np.argmin(tape.gradient(loss, logits), axis=1).tolist() == LABELS.tolist()


@pytest.mark.parametrize(("loss", "factor"), [("bce", 1), ("bce_sum", 5)])
def test_a_threshold_makes_both_mixed_classes_present(loss, factor):
    for mixup_lambda, present in (
        (0.3, np.maximum(np.eye(5)[LABELS], np.eye(5)[LABELS[::-1]])),
        (0.9, np.eye(5)[LABELS]),
    ):
        expected = factor * keras.losses.binary_crossentropy(present, LOGITS, from_logits=True)
        np.testing.assert_allclose(loss_of(LABELS, mixup_lambda, loss=loss, target_threshold=0.2), expected, 1e-5)


def test_several_labels_weigh_each_classes_positives():
    expected = tf.nn.weighted_cross_entropy_with_logits(np.float32(SEVERAL), LOGITS, WEIGHTS).numpy().sum(axis=1)
    np.testing.assert_allclose(loss_of(SEVERAL, weights=WEIGHTS), expected, 1e-5)


def test_distillation_is_the_softened_divergence_from_the_teacher():
    keys = {"teachers": TEACHERS, "teacher": "any", "teacher_weight": 0.75, "teacher_temperature": 2}
    divergence = rel_entr(softmax(TEACHERS / 2, axis=1), softmax(LOGITS / 2, axis=1)).sum(axis=1)
    np.testing.assert_allclose(loss_of(**keys), 0.25 * loss_of() + 0.75 * 4 * divergence, 1e-5)
    p = expit(TEACHERS / 2)
    q = expit(LOGITS / 2)
    divergence = (rel_entr(p, q) + rel_entr(1 - p, 1 - q)).sum(axis=1)
    np.testing.assert_allclose(loss_of(SEVERAL, **keys), 0.25 * loss_of(SEVERAL) + 0.75 * 4 * divergence, 1e-5)


def test_of_several_labels_the_highest_counts():
    logits = tf.constant([[1.0, 3, 2]] * 3)
    labels = tf.constant([[1, 1, 0], [1, 0, 1], [0, 0, 0]])
    assert label_ranks(logits, labels).numpy().tolist() == [0, 1, np.inf]
