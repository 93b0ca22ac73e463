"""What every built-in family must do in the trainer."""

import keras
import numpy as np
import pytest
from PIL import Image

from hvdtrain import InputError
from hvdtrain.engine.buckets import cut_model
from hvdtrain.models.registry import build_model
from hvdtrain.models.resampling import bicubic_matrix
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.structure import block_numbers, drop_path_layers, is_kernel
from hvdtrain.models.tensors import named_variables, walk
from hvdtrain.models.vit import attention_cores
from tests.jobs import small_table
from tests.models.tiny import TINY
from tests.replicas import replica_for, run_steps

PIXELS = np.random.default_rng(0).normal(size=(2, 13, 22, 3)).astype(np.float32)
FAMILIES = ["vit_ti16", "convnext_t", pytest.param("mobilenet_v2", marks=pytest.mark.long)]


def tiny(name, **changes):
    return build_model(ModelSpec(name, ("a", "b"), options=TINY.get(name, {}), **changes), seed=0)


def two_sizes(name, **changes):
    """A frozen phase, and then a larger one that is not square."""
    phases = [
        {"epoch": [0, 0.1], "lr": 0.05, "batch_size": 2, "image_size": 8, "freeze_backbone": True},
        {"epoch": [0.1, 1], "lr": 0.05, "batch_size": 2, "image_size": [12, 16]},
    ]
    return small_table(model=name, model_options=TINY[name], phases=phases, **changes)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("vit_ti16", 5_717_416 - 192),  # the class token's position is part of the token here
        ("vit_s16", 22_050_664 - 384),
        ("vit_b16", 86_567_656 - 768),
        ("vit_l16", 304_326_632 - 1024),
        ("convnext_t", 28_589_128),
        ("convnext_s", 50_223_688),
        ("convnext_b", 88_591_464),
        ("mobilenet_v2", 3_504_872),
    ],
)
def test_parameter_counts_are_timms(name, parameters):
    model = build_model(ModelSpec(name, tuple(map(str, range(1000)))))
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == parameters


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_made_of_stock_layers_and_cuts_into_buckets(name, tmp_path):
    model = tiny(name)
    x = PIXELS
    assert all(type(layer).__module__.startswith("keras.") for _, layer in walk(model))
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(PIXELS), model(PIXELS))
    for part in (parts := cut_model(model, bucket_bytes=100)):
        x = part(x)
    assert len(parts) > 3
    np.testing.assert_array_equal(x, model(PIXELS))


@pytest.mark.parametrize("name", [FAMILIES[0], *(pytest.param(it, marks=pytest.mark.long) for it in list(TINY)[1:])])
def test_it_trains_its_head_and_then_everything_at_another_size(name, tiny_data):
    replica = replica_for(two_sizes(name), tiny_data)
    before = replica.learner.state.copy_to_host()
    moved = []
    for step in range(2):
        run_steps(replica, range(step, step + 1))
        now = replica.learner.state.copy_to_host()
        moved.append({key for key in now if key.startswith("model/") and (now[key] != before[key]).any()})
    assert moved[0] == {"model/head/kernel", "model/head/bias"}
    assert moved[1] >= {key for key in before if key.startswith("model/") and key.endswith("kernel")}


@pytest.mark.long
@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_xla_and_half_precision_give_the_same_first_losses(name, precision, tiny_data):
    tables = two_sizes(name), two_sizes(name, xla=True, precision=precision)
    plain, compiled = ([it[0] for it in run_steps(replica_for(table, tiny_data), range(2))] for table in tables)
    assert compiled == pytest.approx(plain, rel=1e-3 if precision == "fp32" else 0.05)


def test_what_the_trainer_reads_of_a_vit():
    model = tiny("vit_ti16", embedding=2)
    numbers = block_numbers(model)
    expected = {"stem_position_embedding": 0, "block1_qkv": 1, "block2_mlp2": 2, "embedding": 3, "head": 3}
    assert {name: numbers[f"{name}/kernel"] for name in expected} == expected
    assert numbers["final_norm/gamma"] == 2
    kernels = {name.split("/")[0].split("_")[-1] for name, it in named_variables(model).items() if is_kernel(name, it)}
    assert kernels == {"conv", "qkv", "projection", "mlp1", "mlp2", "embedding", "head"}
    assert [depth for _, depth in drop_path_layers(model)] == [0, 0, 1, 1]


def test_blocks_are_counted_across_stages_and_only_in_our_models():
    resnet = tiny("resnet8")
    assert sorted(set(block_numbers(resnet).values())) == [0, 1, 2, 3, 4]
    assert [depth for _, depth in drop_path_layers(resnet)] == [0, 0.5, 1]
    assert block_numbers(tiny("convnext_t"))["stage2_block1_downsample_conv/kernel"] == 2
    assert block_numbers(tiny("tests.user_models:small")) == {}


def test_the_attention_core_can_be_replaced():
    model = tiny("vit_ti16")
    shapes = []
    expected = model(PIXELS)

    def attend(inputs, training=None, mask=None):
        q, k, v = map(np.asarray, inputs)
        shapes.append(q.shape)
        weights = np.exp(np.einsum("bqhc,bkhc->bhqk", q, k) / q.shape[-1] ** 0.5)
        return keras.ops.convert_to_tensor(np.einsum("bhqk,bkhc->bqhc", weights / weights.sum(-1, keepdims=True), v))

    for core in attention_cores(model):
        core.call = attend
    np.testing.assert_allclose(model(PIXELS), expected, atol=1e-6)
    assert shapes == [(2, 1 + 3 * 5, 2, 8)] * 2


def test_positions_are_resampled_as_pillow_does():
    random = np.random.default_rng(0)
    for old, new in random.integers(1, 40, (20, 2)).tolist():
        line = random.normal(size=old).astype(np.float32)
        ones = keras.ops.ones(new)
        expected = np.asarray(Image.fromarray(line[None]).resize((new, 1), Image.Resampling.BICUBIC))[0]
        np.testing.assert_allclose(np.asarray(bicubic_matrix(ones, old, True)) @ line, expected, atol=5e-5)
        np.testing.assert_allclose(bicubic_matrix(ones, new, False), np.eye(new), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vit_s16", {"head": 2}, "unknown key 'head'. Did you mean heads"),
        ("vit_s16", {"heads": 5}, "width 384 is no multiple of heads 5"),
        ("vit_s16", {"depth": 0}, "depth is 0, but should be greater"),
        ("vit_s16", {"patch": 64}, "needs an image_size of at least 64"),
        ("convnext_t", {"depths": [1]}, "depths has 1 stages, and widths has 4"),
        ("convnext_t", {}, "needs an image_size of at least 32"),
    ],
)
def test_what_cannot_be_built_is_refused(name, options, message, tiny_data):
    with pytest.raises(InputError, match=message):
        replica_for(small_table(model=name, model_options=options), tiny_data)
