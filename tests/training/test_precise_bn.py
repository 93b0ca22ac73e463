"""Batch norm's statistics fit the weights that are scored and saved."""

from contextlib import closing

import keras
import numpy as np
import pytest
from keras import layers

import hvdtrain
from tests import jobs
from tests.replicas import replica_for

PHASE = {"epoch": [0, 2], "lr": 0.05, "batch_size": 25, "image_size": 8}


def slow_statistics(classes, norm_is_trainable=True):
    """The moving averages hardly leave their start, which is far from what the layer sees."""
    norm = layers.BatchNormalization(momentum=0.999, name="norm", trainable=norm_is_trainable)
    pooled = [keras.Input((None, None, 3)), layers.GlobalAveragePooling2D(), layers.Rescaling(1, 20)]
    return keras.Sequential([*pooled, layers.Dense(6, use_bias=False, name="first"), norm, layers.Dense(classes)])


def table_of(**changes):
    return jobs.small_table(ranks=2, model=f"{__name__}:slow_statistics", phases=[PHASE]) | changes


def train(table, data, folder, **flags):
    return hvdtrain.train(table, data_dir=data, log_dir=folder, verbosity=0, tensorboard=False, **flags)


def test_the_statistics_of_the_weights_and_of_their_average_are_those_of_the_latest_batches(tiny_data, tmp_path):
    table = table_of(ema=0.9, mean=0, std=100)
    summary = train(table, tiny_data, tmp_path)
    with closing(replica_for(table, tiny_data).batches(range(3, 6))) as batches:
        slices = np.stack([next(batches).inputs.numpy() for _ in range(3)]).reshape(6, 25, 64, 3)
    saved = jobs.checkpoint(tmp_path)
    for group in map(saved.group, ("model", "ema")):
        seen = (slices.mean(axis=2) / 100 + 20) @ group["first/kernel"]
        assert group["norm/moving_mean"] == pytest.approx(seen.mean(axis=(0, 1)), rel=1e-3)
        assert group["norm/moving_variance"] == pytest.approx(seen.var(axis=1).mean(axis=0), rel=1e-2)
    assert min(summary["eval"]["top1"], summary["eval_raw"]["top1"]) > 0.9
    assert hvdtrain.evaluate(tmp_path)["loss"] == pytest.approx(summary["eval"]["loss"], abs=1e-5)


def test_a_backbone_freezes_with_statistics_that_fit_and_resuming_is_exact(tiny_data, tmp_path):
    table = table_of(ema=0.9, phases=[PHASE, PHASE | {"epoch": [2, 3], "freeze_backbone": True}])
    straight = train(table, tiny_data, tmp_path / "straight", display_every=1)
    losses = [record["loss"] for record in jobs.records(tmp_path / "straight", "train")]
    assert max(losses[6:]) < losses[0] / 2 and straight["eval"]["top1"] > 0.9
    for stop in (5, 6, None):  # amid the batches that are measured, then just before the freeze
        train(table, tiny_data, tmp_path / "resumed", max_steps=stop)
    expected, found = (jobs.checkpoint(tmp_path / name).tensors for name in ("straight", "resumed"))
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_a_layer_that_is_not_trained_keeps_its_statistics(tiny_data, tmp_path):
    train(table_of(model_options={"norm_is_trainable": False}), tiny_data, tmp_path, max_steps=2)
    saved = jobs.checkpoint(tmp_path).group("model")
    assert (saved["norm/moving_mean"].tolist(), saved["norm/moving_variance"].tolist()) == ([0] * 6, [1] * 6)
