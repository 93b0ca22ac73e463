"""The step against plain Keras, in one process."""

from contextlib import closing

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain import InputError
from hvdtrain.engine import step
from hvdtrain.input.augmentation.mixing import Mix
from hvdtrain.models.registry import build_model
from hvdtrain.models.tensors import named_variables
from hvdtrain.tasks.classification import class_logits, cross_entropy, label_ranks, mixed
from hvdtrain.training.warm_up import warm_up
from tests.jobs import small_table
from tests.replicas import replica_for, run_steps

RANDOM = np.random.default_rng(0)


def one_phase(**changes):
    return [{"epoch": [0, 2], "lr": 0.5, "batch_size": 10, "image_size": 12} | changes]


@pytest.mark.parametrize(
    ("model", "options"),
    [("resnet8", {}), ("tests.user_models:Subclassed", {}), ("tests.user_models:fixed_size", {"l2": 0.3})],
)
def test_a_step_is_the_mean_of_keras_gradients_over_slices(tiny_data, model, options):
    settings = {"optimizer": "momentum", "weight_decay": 0, "model": model, "model_options": options}
    replica = replica_for(small_table(ranks=2, phases=one_phase(), **settings), tiny_data)
    run_steps(replica, range(2))  # away from the zero gammas of a new ResNet
    before = replica.learner.state.copy_to_host()
    with closing(replica.batches(range(2, 3))) as batches:
        images, labels, *_ = next(batches)
    run_steps(replica, range(2, 3))
    after = replica.learner.state.copy_to_host()

    stock = build_model(replica.learner.network.spec)
    variables = named_variables(stock)
    per_slice = []
    for x, y in zip(tf.split(images, 2), tf.split(labels, 2), strict=True):
        for name, variable in variables.items():
            variable.assign(before[f"model/{name}"])
        with tf.GradientTape() as tape:
            logits = stock((x.numpy() - np.float32([121, 115, 100])) / np.float32([70, 68, 71]), training=True)
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, logits, True)) + sum(stock.losses)
        gradients = tape.gradient(loss, {name: it.value for name, it in variables.items() if it.trainable})
        per_slice.append({name: variable.numpy() for name, variable in variables.items()} | gradients)

    for name, variable in variables.items():
        expected = np.mean([values[name] for values in per_slice], axis=0)
        if variable.trainable:
            np.testing.assert_allclose(
                after[f"momentum/{name}"] - 0.9 * before[f"momentum/{name}"], expected, atol=2e-4
            )
        else:  # the moving variance is unbiased here, and biased in Keras
            np.testing.assert_allclose(after[f"model/{name}"], expected, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize(("xla", "graphs"), [(False, 1), (True, 2)])
def test_at_most_one_trace_a_shape(tiny_data, monkeypatch, xla, graphs):
    traces = []
    trace = step.forward_backward
    monkeypatch.setattr(step, "forward_backward", lambda *arguments: traces.append(arguments) or trace(*arguments))
    replica = replica_for(small_table(xla=xla), tiny_data)
    warm_up(replica, 0, print)
    assert len(traces) == graphs
    run_steps(replica, range(18))
    assert len(traces) == graphs


@pytest.mark.parametrize(("precision", "xla"), [("fp16", True), ("fp16", False), ("bf16", False)])
def test_half_precision_follows_fp32(tiny_data, precision, xla):
    table = small_table(model="tests.user_models:without_dropout", ranks=1, phases=one_phase(lr=0.05))
    full, half = (replica_for(table | it, tiny_data) for it in ({}, {"precision": precision, "xla": xla}))
    losses = [np.array(run_steps(replica, range(8)))[:, 0] for replica in (full, half)]
    np.testing.assert_allclose(*losses, atol=0.03)
    assert not np.array_equal(*losses)
    assert half.learner.state.model.trainable[0].dtype == tf.float32


def test_a_frozen_backbone_stays_as_it_is(tiny_data):
    phases = one_phase(freeze_backbone=True) + one_phase(epoch=[2, 3])
    replica = replica_for(small_table(ranks=3, phases=phases, embedding=2, optimizer="adamw"), tiny_data)
    start = replica.learner.state.copy_to_host()

    def changed():
        now = replica.learner.state.copy_to_host()
        return {name.split("/")[1] for name in start if name.startswith("model/") and (start[name] != now[name]).any()}

    run_steps(replica, range(10))
    assert changed() == {"embedding", "dense.0"}
    run_steps(replica, range(10, 11))
    assert {"conv2d.0", "batchnormalization.0"} < changed()


def test_dropout_differs_between_steps(tiny_data):
    replica = replica_for(small_table(ranks=1, phases=one_phase(lr=0)), tiny_data)
    with closing(replica.batches(range(2))) as batches:
        first = next(batches)
        second = next(batches)
    same_images = [first._replace(seeds=batch.seeds) for batch in (first, second, first)]
    losses = [float(replica.train_on(replica.job.plan.phases[0], batch)[0][0]) for batch in same_images]
    assert losses[0] == losses[2] != losses[1]


def test_running_out_of_memory_splits_the_phase_before_step_0(tiny_data):
    table = small_table(model="tests.user_models:fussy", model_options={"pixels": 5 * 12 * 12})
    replica = replica_for(table, tiny_data)
    said = []
    replica = warm_up(replica, 0, said.append)
    assert replica.parts_per_slice == [1, 2]
    assert "Phase 2 runs out of memory" in said[0] and "batches of 2" in said[-1]
    assert np.isfinite(run_steps(replica, range(9, 12))).all()
    assert replica.evaluator.evaluate(replica.learner.state.for_inference).summary()["count"] == 101
    with pytest.raises(InputError, match="even one image runs out of memory"):
        warm_up(replica_for(table | {"model_options": {"pixels": 1}}, tiny_data), 0, print)


def test_one_logit_gives_the_sigmoid_loss():
    logits = tf.constant([[-2.0], [0.5]])
    labels = tf.constant([1, 0])
    expected = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(labels, tf.float32), logits[:, 0])
    np.testing.assert_allclose(cross_entropy(class_logits(logits), labels), expected, 1e-6)


def test_mixup_blends_and_cutmix_pastes():
    x = RANDOM.normal(size=(4, 6, 8, 3)).astype(np.float32)
    pasted = x.copy()
    pasted[:, 1:4, 2:7] = x[::-1, 1:4, 2:7]
    np.testing.assert_allclose(mixed(tf.constant(x), np.float32(Mix(0.3, 0.3))), 0.3 * x + 0.7 * x[::-1], atol=1e-6)
    np.testing.assert_array_equal(mixed(tf.constant(x), np.float32(Mix(0.7, 1, 1, 2, 4, 7))), pasted)


def test_neither_ties_nor_nans_count_as_hits():
    logits = tf.constant([[1.0, 3, 2], [0, 0, 0], [np.nan, 0, 0]])
    assert label_ranks(logits, tf.constant([2, 2, 0])).numpy().tolist() == [1, 2, np.inf]
