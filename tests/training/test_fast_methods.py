"""Muon, alternating flips, patch dropout, flip averaging and kept features, in whole runs."""

import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from hvdtrain.engine.batch import Hyperparameters, MicroBatch
from hvdtrain.engine.dropout import ScheduledDropout
from hvdtrain.input.training_batches import step_inputs
from hvdtrain.models.registry import build_model
from hvdtrain.models.residual import PATCH_DROPOUT
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.overrides import Overrides, override
from hvdtrain.strategy.plan import Plan
from hvdtrain.training.frozen_features import with_frozen_features
from tests.engine.test_step import replica_for, run_steps
from tests.engine.test_update import TINY_VIT
from tests.jobs import small_table, summary, train
from tests.models.tiny import TINY
from tests.training.test_ranks import assert_same_weights

WHOLE = {"crop_area": 1, "flip": False, "freeze_backbone": True}


def with_every_key(model, **phase):
    """10 steps on kept features, 10 that train everything, and 8 more at another size."""
    phases = [
        {"epoch": [0, 2], "lr": 0.02, "batch_size": 15, "image_size": 12} | WHOLE,
        {"epoch": [2, 4], "lr": 0.005, "batch_size": 15, "image_size": 12, **phase},
        {"epoch": [4, 5], "lr": [0.005, 0], "batch_size": 9, "image_size": 16},
    ]
    return small_table(
        ranks=2,
        model=model,
        model_options={"fastnet": {"widths": [8, 16], "depth": 3}, **TINY}[model],
        optimizer="muon",
        every_phase={"data_dir": "24", "flip": "alternating"},
        phases=phases,
        eval={"batch_size": 64, "flip_average": True, "every_epochs": 0},
    )


TABLES = {"fastnet": with_every_key("fastnet"), "vit": with_every_key("vit_ti16", patch_dropout=0.5)}


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("name", TABLES)
def test_it_resumes_to_the_same_hash_and_two_ranks_agree_with_one(tiny_data, tmp_path, name):
    straight, resumed, two = (tmp_path / it for it in ("straight", "resumed", "two"))
    train(TABLES[name], tiny_data, straight)
    for flags in (["--max_steps", 7], ["--max_steps", 17], []):
        train(TABLES[name], tiny_data, resumed, *flags)
    train(TABLES[name], tiny_data, two, "--overlap", "--bucket_mb", 0.002, ranks=2)
    assert summary(straight)["weights_sha256"] == summary(resumed)["weights_sha256"]
    assert summary(straight)["eval"]["top1"] > 0.9
    assert_same_weights(straight, two, 1e-3)


def test_steps_on_kept_features_equal_steps_through_the_backbone(tiny_data):
    plain, other = (replica_for(TABLES["fastnet"], tiny_data) for _ in range(2))
    kept = with_frozen_features(other, first_step=0)
    assert {index: it.shape for index, it in kept.resources.features.items()} == {0: (150, 16)}
    np.testing.assert_allclose(run_steps(kept, range(12)), run_steps(plain, range(12)), 1e-4, 1e-6)


@pytest.mark.parametrize("change", [{"flip": True}, {"crop_area": 0.9}, {"mixup": 0.2}, {"freeze_backbone": False}])
def test_no_features_are_kept_where_they_could_be_stale(tiny_data, change):
    first, *_ = TABLES["fastnet"]["phases"]
    table = TABLES["fastnet"] | {"phases": [first | change, first | {"epoch": [2, 4]}]}
    features = with_frozen_features(replica_for(table, tiny_data), 0).resources.features
    assert list(features) == ([] if "freeze_backbone" in change else [1])


def test_patch_dropout_keeps_other_tokens_of_each_image_and_only_in_training():
    model = build_model(TINY_VIT)
    dropout = ScheduledDropout()
    dropout.install_patch_dropout(model)
    layer = model.get_layer(PATCH_DROPOUT)
    tokens = np.tile(np.arange(20, dtype=np.float32)[:, None], (200, 1, 16))
    with dropout.at(MicroBatch(tokens, None, tf.constant(5, tf.int64), None, None, tf.range(200)), patch_dropout=0.75):
        kept = layer(tokens, training=True).numpy()[..., 0].astype(int)
        np.testing.assert_array_equal(layer(tokens, training=False), tokens)
    assert {len(set(row)) for row in kept} == {5}
    assert np.bincount(kept.ravel()) == pytest.approx([50] * 20, abs=25)


def test_patch_dropout_is_refused_for_a_model_without_patches(tiny_data):
    with pytest.raises(hvdtrain.InputError, match="patch_dropout needs a ViT"):
        replica_for(with_every_key("fastnet", patch_dropout=0.5), tiny_data)


def test_flip_averaging_gives_an_image_and_its_mirror_image_the_same_logits(tiny_data):
    learner = replica_for(TABLES["fastnet"], tiny_data).learner
    images = np.random.default_rng(0).integers(0, 256, (2, 12, 12, 3), np.uint8)
    left, right = (learner.network.logits(it, *learner.state.model) for it in (images, images[:, :, ::-1]))
    assert not np.allclose(left, right)
    np.testing.assert_allclose(learner.network.logits(images, *learner.state.model, True), (left + right) / 2, 1e-5)


def test_a_phases_weight_decay_replaces_the_tables_until_the_flag_replaces_both():
    first, *others = TABLES["fastnet"]["phases"]
    table = stored_table(TABLES["fastnet"] | {"weight_decay": 0.5, "phases": [first | {"weight_decay": 0}, *others]})

    def decays(table):
        steps = (Plan(table, 150).at(step) for step in (0, 10))
        return [Hyperparameters(*step_inputs(table, at, [])[2]).weight_decay for at in steps]

    assert decays(table) == [0, 0.5]
    assert decays(override(table, Overrides(wdecay=0.25))) == [0.25, 0.25]
