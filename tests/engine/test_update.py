"""The update against independent references."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain import InputError
from hvdtrain.engine.allreduce import Sums
from hvdtrain.engine.batch import Hyperparameters
from hvdtrain.engine.dropout import ScheduledDropout
from hvdtrain.engine.learner import Learner, LossScale, State
from hvdtrain.engine.network import Network, WeightGroups
from hvdtrain.engine.step import Step, update
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import tensors_of
from hvdtrain.strategy.loading import stored_table
from hvdtrain.tasks.classification import Classification
from hvdtrain.training.building import build_optimizer, loss_scaling
from tests.jobs import small_table
from tests.models.tiny import TINY

RATES = [0.1, 0.1, 0.5, 0.01]
DECAY = 0.05
TINY_VIT = ModelSpec("vit_ti16", ("a", "b", "c"), options=TINY["vit_ti16"])


class Bench:
    def __init__(self, spec=None, precision="fp32", **changes):
        spec = spec or ModelSpec("tests.user_models:small", ("a", "b"))
        model = build_model(spec, seed=0)
        self.start = tensors_of(model)
        self.table = stored_table(small_table(**{"weight_decay": DECAY} | changes))
        groups = WeightGroups.of(model, self.table.decayed, self.table.layer_decay)
        self.network = Network(model, spec, bucket_bytes=1000, groups=groups)
        optimizer = build_optimizer(self.table)
        scaling = loss_scaling(self.table, precision)
        self.state = State(self.network, optimizer, scaling, {f"model/{k}": v for k, v in self.start.items()})
        parts = self.network, self.state, Classification(False), optimizer, ScheduledDropout(), scaling
        self.learner = Learner(*parts, slices=self.table.ranks, mix_size=6, xla=False, is_on_gpu=False)
        shapes = {name: shape for part in self.network.segments for name, shape in part.weights.shapes.items()}
        random = np.random.default_rng(0)
        self.gradients = [{k: random.normal(size=s).astype(np.float32) for k, s in shapes.items()} for _ in RATES]

    def step(self, gradients, rate):
        scale = float(self.state.loss_scale.numpy()) * self.table.ranks
        flats = [tf.constant(part.weights.pack(gradients) * scale) for part in self.network.segments]
        sums = Sums(flats, tf.ones(self.learner.sums_spec().metrics.shape))
        hyperparameters = tf.constant(Hyperparameters(rate, 0.9, self.table.weight_decay, 0, 0, 0, 1), tf.float32)
        values = update(self.learner, sums, hyperparameters).numpy()
        self.metrics = dict(zip(Step(self.learner).metric_names, values, strict=True))
        return self.state.copy_to_host()

    def check_against(self, reference):
        """`reference(weights, gradients, decay)` follows one tensor through all of RATES."""
        for gradients, rate in zip(self.gradients, RATES, strict=True):
            result = self.step(gradients, rate)
        for name in self.gradients[0]:
            decay = 0 if "batchnorm" in name else DECAY
            expected = reference(self.start[name], [gradients[name] for gradients in self.gradients], decay)
            np.testing.assert_allclose(result[f"model/{name}"], expected, atol=2e-5, err_msg=name)


def test_a_new_resnet50_has_the_recipes_decay_term():
    bench = Bench(ModelSpec("resnet50", tuple(map(str, range(1000)))), weight_decay=2e-4)
    bench.step(bench.gradients[0], 0.1)
    assert bench.metrics["l2_penalty"] == pytest.approx(2.677, abs=0.01)
    assert sum(part.weights.size for part in bench.network.segments) == 25_557_032


@pytest.mark.parametrize("name", ["nesterov", "momentum"])
def test_momentum_matches_tensorflows_kernel_across_a_change_of_rate(name):
    def reference(start, gradients, decay):
        weights = tf.Variable(start)
        velocity = tf.Variable(tf.zeros_like(start))
        for gradient, rate in zip(gradients, RATES, strict=True):
            tf.raw_ops.ResourceApplyMomentum(
                var=weights.handle,
                accum=velocity.handle,
                lr=rate,
                grad=gradient + decay * weights,
                momentum=0.9,
                use_nesterov=name == "nesterov",
            )
        return weights

    Bench(optimizer=name).check_against(reference)


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_adam_matches_keras(name):
    def reference(start, gradients, decay):
        weights = keras.Variable(start)
        optimizer = keras.optimizers.AdamW(weight_decay=decay if name == "adamw" else 0.0, epsilon=1e-12)
        for gradient, rate in zip(gradients, RATES, strict=True):
            optimizer.learning_rate = rate
            optimizer.apply([gradient + (0 if name == "adamw" else decay) * weights.value], [weights])
        return weights.numpy()

    Bench(optimizer=name, adam_epsilon=1e-12).check_against(reference)


def test_lars_matches_its_paper():
    def reference(weights, gradients, decay):
        velocity = 0
        norm = np.linalg.norm
        for gradient, rate in zip(gradients, RATES, strict=True):
            local = 0.02 * norm(weights) / (norm(gradient) + decay * norm(weights)) if weights.ndim > 1 else 1
            velocity = 0.9 * velocity + rate * local * (gradient + decay * weights)
            weights = weights - velocity
        return weights

    Bench(optimizer="lars", lars_trust=0.02).check_against(reference)


def test_clipping_is_by_the_global_norm():
    bench = Bench(optimizer="momentum", clip_norm=2, weight_decay=0, precision="fp16")
    result = bench.step(bench.gradients[0], 1.0)
    clipped, norm = tf.clip_by_global_norm(list(bench.gradients[0].values()), 2)
    assert bench.metrics["grad_norm"] == pytest.approx(float(norm)) and norm > 2
    for name, expected in zip(bench.gradients[0], clipped, strict=True):
        np.testing.assert_allclose(bench.start[name] - result[f"model/{name}"], expected, atol=1e-6)


@pytest.mark.parametrize(("ema", "kept"), [(0.9998, [2 / 11, 3 / 12]), (0.2, [2 / 11, 0.2])])
def test_ema_follows_weights_and_statistics_and_warms_up(ema, kept):
    bench = Bench(ema=ema)
    first, second = (bench.step(gradients, 0.1) for gradients in bench.gradients[:2])
    for name, average in bench.start.items():
        for share, state in zip(kept, (first, second), strict=True):
            average = share * average + (1 - share) * state[f"model/{name}"]
        np.testing.assert_allclose(second[f"ema/{name}"], average, atol=1e-6)


def test_lamb_moves_each_kernel_by_the_rates_share_of_its_norm_and_the_rest_as_adam():
    bench = Bench(optimizer="lamb", decayed="kernels")
    result = bench.step(bench.gradients[0], 0.01)
    for name, gradient in bench.gradients[0].items():
        start = bench.start[name]
        direction = np.sign(gradient) + DECAY * start
        trusted = direction * np.linalg.norm(start) / np.linalg.norm(direction)
        expected = trusted if name.endswith("kernel") else np.sign(gradient)
        np.testing.assert_allclose((start - result[f"model/{name}"]) / 0.01, expected, atol=1e-3, err_msg=name)


def test_a_vits_rate_falls_block_by_block_and_only_its_matrices_decay():
    bench = Bench(TINY_VIT, optimizer="momentum", layer_decay=0.5, decayed="kernels")
    result = bench.step(bench.gradients[0], 1.0)
    expected = {  # the rate, and the decay
        "stem_conv/kernel": (0.125, DECAY),
        "stem_position_embedding/kernel": (0.125, 0),
        "stem_class_token/kernel": (0.125, 0),
        "block1_qkv/kernel": (0.25, DECAY),
        "block2_mlp_layer_scale/kernel": (0.5, 0),
        "block2_norm1/gamma": (0.5, 0),
        "head/kernel": (1, DECAY),
    }
    for name, (rate, decay) in expected.items():
        start = bench.start[name]
        step = rate * (bench.gradients[0][name] + decay * start)
        np.testing.assert_allclose(start - result[f"model/{name}"], step, atol=1e-6, err_msg=name)


def test_muon_moves_hidden_kernels_equally_in_every_direction_and_the_rest_as_adamw():
    muon, adamw = (Bench(TINY_VIT, optimizer=name, weight_decay=0) for name in ("muon", "adamw"))
    ours, plain = (it.step(it.gradients[0], 0.01) for it in (muon, adamw))
    hidden = {f"block{n}_{part}/kernel" for n in (1, 2) for part in ("qkv", "projection", "mlp1", "mlp2")}
    for name in muon.gradients[0].keys() - hidden:
        np.testing.assert_array_equal(ours[f"model/{name}"], plain[f"model/{name}"], err_msg=name)
    for name in hidden:
        step = (muon.start[name] - ours[f"model/{name}"]) / (0.01 * 0.2 * np.sqrt(max(muon.start[name].shape)))
        left, _, right = np.linalg.svd(muon.gradients[0][name], full_matrices=False)
        values = np.diag(left.T @ step @ right.T)
        np.testing.assert_allclose(left * values @ right, step, atol=1e-3, err_msg=name)
        assert np.median(values) > 0.68 and values.max() < 1.21


def test_layer_decay_is_refused_for_a_model_of_unknown_depths():
    with pytest.raises(InputError, match="layer_decay needs to know the depth of each layer"):
        Bench(layer_decay=0.5)


@pytest.mark.parametrize("optimizer", ["nesterov", "adam", "muon"])
def test_an_overflow_changes_nothing_but_the_scale(optimizer):
    bench = Bench(precision="fp16", loss_scale="dynamic", ema=0.9, optimizer=optimizer)
    before = bench.step(bench.gradients[0], 0.1)
    bench.gradients[1]["conv2d.0/kernel"][0, 0, 0, 0] = np.inf
    after = bench.step(bench.gradients[1], 0.1)
    changed = {name.removeprefix("counters/") for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"dynamic_loss_scale", "skipped", "skipped_in_a_row", "good_in_a_row"}
    assert after["counters/dynamic_loss_scale"] == before["counters/dynamic_loss_scale"] / 2


def test_a_dynamic_scale_grows_after_enough_good_steps():
    scaling = LossScale(8.0, is_dynamic=True)
    assert [float(scaling.after(tf.constant(8.0), tf.constant(good))) for good in (1999, 2000, 2001)] == [8, 16, 8]
