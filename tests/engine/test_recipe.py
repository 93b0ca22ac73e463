"""Drop-path, dropout, class weights and the teacher, from a table."""

from contextlib import closing

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from hvdtrain import InputError
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.engine.batch import Hyperparameters, MicroBatch
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.runs.job import open_job
from hvdtrain.strategy.loading import stored_table
from hvdtrain.training.building import class_weights, scheduled_dropout
from tests import jobs
from tests.jobs import small_table
from tests.models.tiny import TINY
from tests.replicas import replica_for, run_steps


def table_with(phase, **keys):
    return small_table(ranks=1, every_phase={"data_dir": "24", **phase}, **keys)


@pytest.mark.parametrize(("rule", "rates"), [("linear", [0, 0, 0.2, 0.2, 0.4, 0.4]), ("uniform", [0.4] * 6)])
def test_each_branch_drops_whole_samples_at_its_rate_and_keeps_the_mean(rule, rates):
    model = build_model(ModelSpec("vit_ti16", ("a", "b"), options=TINY["vit_ti16"] | {"depth": 3}))
    dropping = scheduled_dropout(
        model, stored_table(table_with({"drop_path": 0.4, "dropout": 0.1}, drop_path_rule=rule))
    )
    _, *branches, head = [layer for layer in model.layers if isinstance(layer, keras.layers.Dropout)]
    rates_now = tf.constant(Hyperparameters(0, 0, 0, 0, 0.4, 0.1, 1), tf.float32)
    with dropping.at(MicroBatch(tf.ones(100_000), None, tf.constant(7, tf.int64), None, rates_now, tf.range(100_000))):
        outputs = np.array([layer(tf.ones((100_000, 2, 3)), training=True) for layer in branches])
        features = head(tf.ones((100_000, 20)), training=True).numpy()
        assert (branches[-1](tf.ones((9, 2, 3)), training=False).numpy() == 1).all()
    assert (outputs == outputs[:, :, :1, :1]).all()
    np.testing.assert_allclose((outputs == 0).mean(axis=(1, 2, 3)), rates, atol=0.006)
    np.testing.assert_allclose([*outputs.mean(axis=(1, 2, 3)), features.mean()], 1, atol=0.04)
    assert not np.array_equal(outputs[-1], outputs[-2])
    assert (features == 0).mean() == pytest.approx(0.1, abs=0.01) and features.any(axis=1).all()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_rate_acts_in_its_own_phase_only(tiny_data, frozen):
    phase = {"lr": 0, "batch_size": 30, "image_size": 12, "freeze_backbone": frozen}
    phases = [phase | {"epoch": [0, 1]}, phase | {"epoch": [1, 2], "dropout" if frozen else "drop_path": 0.5}]
    replica = replica_for(table_with({}, model="vit_ti16", model_options=TINY["vit_ti16"], phases=phases), tiny_data)
    with closing(replica.batches(range(2))) as batches:
        first = next(batches)
        second = next(batches)
    with closing(replica.batches(range(5, 6))) as batches:
        later = next(batches)
    plain, dropped = (
        {
            float(replica.train_on(phase, first._replace(seeds=it.seeds, hyperparameters=own.hyperparameters))[0][0])
            for it in (first, second, first)
        }
        for phase, own in zip(replica.job.plan.phases, (first, later), strict=True)
    )
    assert len(plain) == 1 and len(dropped - plain) == 2


@pytest.mark.parametrize("key", ["drop_path", "dropout"])
def test_a_model_with_no_place_for_a_rate_is_refused(tiny_data, key):
    with pytest.raises(InputError, match=f"{key} needs a Dropout layer named"):
        replica_for(table_with({key: 0.1}), tiny_data)


def test_class_weights_by_name_and_by_count(tiny_data):
    def weights(chosen):
        return class_weights(open_job(stored_table(small_table(class_weights=chosen)), tiny_data))

    assert weights({"class2": 3}).tolist() == [1, 1, 3, 1]
    np.testing.assert_allclose(weights("balanced") * [38, 38, 37, 37], 150 / 4, 1e-6)
    with pytest.raises(InputError, match=r"the data has no class 'clas2'.*class2"):
        weights({"clas2": 3})
    with pytest.raises(InputError, match="all 0"):
        weights({f"class{number}": 0 for number in range(4)})


@pytest.mark.ranks
@pytest.mark.slow
def test_a_student_learns_from_its_teacher_alone_and_resumes_only_with_the_same_one(tiny_data, tmp_path):
    """The teacher has other statistics, and a fifth class that comes first."""
    source = jobs.write_pictures(tmp_path / "source", {"train": 150, "val": 10}, classes=5)
    for split in ("train", "val"):
        (source / split / "class4").rename(source / split / "another")
    prepare(source, tmp_path / "data", [24])

    def train(table, data, name, **flags):
        strategy = jobs.write_table(tmp_path, table)
        return hvdtrain.train(strategy, data_dir=data, log_dir=tmp_path / name, verbosity=0, **flags)

    teacher = table_with({}, mean=[0, 0, 0], std=[200, 200, 200], bn_momentum=0.5)
    train(teacher, tmp_path / "data", "teacher", max_steps=60)
    student = table_with({"mixup": 0.5}, teacher=str(tmp_path / "teacher"), teacher_weight=1, bn_momentum=0.5)
    assert train(student, tiny_data, "student", max_steps=60)["eval"]["top1"] > 0.9

    train(teacher, tmp_path / "data", "teacher")
    with pytest.raises(InputError, match="teacher: its weights have changed"):
        train(student, tiny_data, "student")
    with pytest.raises(InputError, match=r"teacher .*student.* such as 'another', have no single match"):
        run_steps(replica_for(student | {"teacher": str(tmp_path / "student")}, tmp_path / "data"), range(1))
