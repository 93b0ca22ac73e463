import re
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from hvdtrain import InputError
from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.devices import Device
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.teacher import load_teacher
from hvdtrain.models.tensors import assign
from hvdtrain.tasks.classification import Classification
from hvdtrain.tasks.distillation import Distillation
from tests import jobs
from tests.models import foreign
from tests.replicas import replica_for

PIXELS = np.random.default_rng(0).normal(size=(2, 12, 12, 3)).astype(np.float32)


def test_a_run_teaches_the_students_classes_in_the_students_order(tiny_data, tmp_path):
    run = tmp_path / "run"
    cluster = Cluster(Device(False, 2))
    table = jobs.write_table(tmp_path, jobs.small_table(mean=7))
    hvdtrain.train(table, data_dir=tiny_data, log_dir=run, max_steps=1)
    checkpoint = jobs.checkpoint(run)
    assign(own := build_model(ModelSpec.from_json(checkpoint.state.model)), checkpoint.weights_for_use(), "the run")
    student = ModelSpec("resnet8", ("class3", "class0", "class1"))
    model, spec, _, _ = load_teacher(str(run), student, cluster, "fp32")
    np.testing.assert_array_equal(model(PIXELS), np.asarray(own(PIXELS))[:, [3, 0, 1]])
    assert spec.normalisation.mean == (7, 7, 7) and not model.trainable_weights
    with pytest.raises(InputError, match=r"teacher .*run: .*cat"):
        load_teacher(str(run), replace(student, class_names=("cat", "dog")), cluster, "fp32")


STUDENT = ModelSpec("resnet8", ("ant", "bee", "cat"), resizes_for_teacher=True)
UNMIXED = tf.constant([1.0, 1, 0, 0, 0, 0])


def vit_teacher(folder, **processor):
    """It was trained at 12 px."""
    return foreign.save(folder, foreign.transformers_vit(), foreign.VIT_CONFIG, foreign.VIT_PROCESSOR | processor)


@pytest.mark.parametrize(("size", "xla"), [((4, 4), False), ((20, 28), True)])
def test_a_teacher_sees_its_own_size_unless_the_run_began_otherwise(tmp_path, size, xla):
    crops = np.random.default_rng(0).integers(0, 256, (2, *size, 3), np.uint8)
    scaled = tf.image.resize(crops, (12, 12), antialias=True)
    for student, shown in ((STUDENT, scaled), (replace(STUDENT, resizes_for_teacher=False), np.float32(crops))):
        teacher = load_teacher(vit_teacher(tmp_path), student, Cluster(Device(False, 2)), "fp32")
        expected = teacher.model(shown / 127.5 - 1)
        any_size = tf.TensorSpec([None, None, None, 3], tf.uint8)
        taught = tf.function(
            Distillation(Classification(False), teacher, 1, 1).teachers_logits, jit_compile=xla, autograph=False
        )
        found = taught.get_concrete_function(any_size, UNMIXED)(tf.constant(crops), UNMIXED)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_run_says_how_well_its_teacher_scores(tiny_data, tmp_path):
    tensors = foreign.transformers_vit(4) | {"classifier.bias": np.float32([0, 99, 0, 0])}  # always class1
    config = foreign.VIT_CONFIG | {"id2label": [f"class{label}" for label in range(4)]}
    teacher = foreign.save(tmp_path, tensors, config, foreign.VIT_PROCESSOR)
    replica = replica_for(jobs.small_table(model="tests.user_models:without_dropout", teacher=teacher), tiny_data)
    split = replica.job.training_split(replica.job.plan.phases[0])
    expected = f"has {np.mean(split.labels[:128] == 1):.0%} top-1 on 128 .* of 12x12 px. Most .* is wrong"
    assert re.search(expected, replica.learner.task.describe_teacher(split, (12, 12), xla=False))


def test_a_softmax_teaches_no_multi_label_student(tmp_path):
    with pytest.raises(InputError, match="gives each image one class"):
        load_teacher(vit_teacher(tmp_path), replace(STUDENT, multi_label=True), Cluster(Device(False, 2)), "fp32")


def test_a_run_does_not_resume_with_the_same_weights_under_other_settings(tiny_data, tmp_path):
    def train(names, **processor):
        config = foreign.VIT_CONFIG | {"id2label": {label: f"class{it}" for label, it in enumerate(names)}}
        teacher = foreign.save(tmp_path / "t", foreign.transformers_vit(4), config, foreign.VIT_PROCESSOR | processor)
        table = jobs.small_table(model="tests.user_models:without_dropout", teacher=teacher)
        return hvdtrain.train(table, data_dir=tiny_data, log_dir=tmp_path / "run", max_steps=1, verbosity=0)

    train("0123")
    assert train("0123")["step"] == 1
    with pytest.raises(InputError, match=r"its settings \(normalisation, classes, image_size\) have changed"):
        train("1023", image_std=0.2, size=16)
