"""Every config key and every tensor of other people's weights is followed, known to be harmless, or refused."""

import contextlib
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.special import expit

import hvdtrain
from hvdtrain import InputError
from hvdtrain.models.hub import config as shared_keys
from hvdtrain.models.hub.preprocessing import Processor, TimmPreprocessing
from hvdtrain.models.hub.reading import read_model
from hvdtrain.models.hub.vit import VIT
from hvdtrain.strategy.table import View
from tests.models import foreign
from tests.models.foreign import HALVES, TIMMS_CONFIG, VIT_CONFIG, VIT_PROCESSOR, renamed, save

VALUES = st.recursive(
    st.booleans() | st.integers(-2, 400) | st.floats(-1, 9) | st.sampled_from(["", "gelu", "avg", "squash", "vit"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["0", "height", "mean"]), inner),
    max_leaves=4,
)
REAL_KEYS = sorted(
    {*shared_keys.Config.model_fields, *TimmPreprocessing.model_fields, *Processor.model_fields, "img_size"}
    | {*VIT.supported, *VIT.shape_keys, *VIT.followed, *VIT.first_values, "image_processor_type"}
)
LEVELS = st.sampled_from(["transformers", "processor", "timm", "model_args", "pretrained_cfg"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


def read_with(folder, level, keys):
    if level in ("transformers", "processor"):
        config, processor = (keys, {}) if level == "transformers" else ({}, keys)
        return read_model(save(folder, foreign.transformers_vit(), VIT_CONFIG | config, VIT_PROCESSOR | processor))
    changes = keys if level == "timm" else {level: TIMMS_CONFIG[level] | keys}
    return read_model(save(folder, foreign.timms_vit(3), TIMMS_CONFIG | changes))


def assert_same(one, other):
    assert (one[0], one[2]) == (other[0], other[2])
    np.testing.assert_equal(one[1], other[1])


@given(LEVELS, st.from_regex(r"(use|with|x)_[a-z]{5,9}_[xyz]", fullmatch=True), VALUES)
def test_an_unknown_key_is_refused_by_name(folder, level, key, value):
    with pytest.raises(InputError, match=f"has {key} .* hvdtrain does not know"):
        read_with(folder, level, {key: value})


@given(st.sampled_from(["transformers", "timm"]), st.sampled_from(sorted(shared_keys._HARMLESS_KEYS)), VALUES)
def test_a_harmless_key_changes_nothing(folder, level, key, value):
    assert_same(read_with(folder, level, {key: value}), read_with(folder, level, {}))


@settings(max_examples=300)
@given(LEVELS, st.dictionaries(st.sampled_from(REAL_KEYS), st.none() | VALUES, min_size=1, max_size=2))
def test_any_value_of_a_real_key_gives_a_usable_model_or_a_refusal(folder, level, keys):
    with contextlib.suppress(InputError):
        spec, tensors, view = read_with(folder, level, keys)
        assert tensors["head/kernel"].shape == (foreign.WIDTH, spec.classes)
        assert foreign.WIDTH % int(spec.options["heads"]) == 0
        assert min(spec.normalisation.std) > 0 and 0 < view.crop_fraction <= 1


@pytest.mark.parametrize(
    ("level", "keys", "cause"),
    [
        ("transformers", {"num_hidden_layers": 6}, "num_hidden_layers 6, and its tensors show 1"),
        ("transformers", {"problem_type": "regression"}, "problem_type 'regression'"),
        ("transformers", {"architectures": ["ViTWithMeanPooling"]}, "ViTWithMeanPooling"),
        ("transformers", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("transformers", {"quantization_config": {"load_in_8bit": True}}, "quantization_config"),
        ("transformers", {"label_names": ["x", "y", "z"]}, "differently in id2label and label_names"),
        ("transformers", {"model_type": "deit"}, "a DeiT with a distillation token"),
        ("timm", {"architecture": "deit_tiny_distilled_patch16_224"}, "a DeiT with a distillation token"),
        ("processor", {"resample": 0}, "resample 0"),
        ("processor", {"do_resize": False}, "do_resize False"),
        ("processor", {"do_flip_channel_order": True}, "do_flip_channel_order"),
        ("processor", {"size": {"shortest_edge": 12, "longest_edge": 20}}, "has size"),
        ("processor", {"do_center_crop": True, "crop_size": 16}, "crop_size"),
        ("processor", {"image_processor_type": "MobileViTImageProcessor"}, "MobileViT"),
        ("pretrained_cfg", {"interpolation": "nearest"}, "interpolation 'nearest'"),
        ("pretrained_cfg", {"crop_pct": 1.15}, "crop_pct 1.15"),
        ("model_args", {"no_embed_class": True}, "no_embed_class True"),
    ],
)
def test_what_cannot_be_followed_is_refused(folder, level, keys, cause):
    with pytest.raises(InputError, match=cause):
        read_with(folder, level, keys)


@pytest.mark.parametrize(
    ("level", "keys", "size", "crop", "fraction"),
    [
        ("pretrained_cfg", {"input_size": [3, 384, 384], "crop_pct": 1, "crop_mode": "squash"}, 384, "squash", 1),
        ("model_args", {"img_size": 96}, 96, "snapped", 96 / 106),
        ("processor", {"size": 224}, 224, "squash", 1),
        ("processor", {"image_processor_type": "BitImageProcessorFast", "size": 256}, 224, "snapped", 0.875),
        ("processor", {"feature_extractor_type": "DeiTFeatureExtractor", "size": 256}, 224, "squash", 0.875),
        ("processor", {"image_processor_type": "ConvNextImageProcessor", "crop_pct": 0.9}, 12, "snapped", 12 / 13),
        ("processor", {"image_processor_type": "ConvNextImageProcessor", "size": None}, 384, "squash", 1),
    ],
)
def test_the_evaluation_crop_is_the_processors(folder, level, keys, size, crop, fraction):
    view = read_with(folder, level, keys)[2]
    assert view == View(image_size=size, crop=crop, crop_fraction=fraction, interpolation=view.interpolation)


def test_a_processor_that_leaves_out_its_statistics_has_those_of_its_class(folder):
    spec, _, _ = read_with(folder, "processor", {"image_mean": None, "image_std": None})
    assert spec.normalisation.mean == spec.normalisation.std == (127.5,) * 3


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (foreign.transformers_vit(), VIT_CONFIG, "has no preprocessor_config.json"),
        (foreign.transformers_vit(), None, "has no preprocessor_config.json"),
        (foreign.timms_vit(3), {"num_heads": 2}, "does not say how its images are normalised"),
        (foreign.timms_vit(3), HALVES, "how many heads"),
    ],
)
def test_what_a_vits_tensors_do_not_show_is_not_guessed(folder, tensors, config, cause):
    with pytest.raises(InputError, match=cause):
        read_model(save(folder, tensors, config))


def test_googles_mobilenet_without_a_processor_has_googles_statistics(folder):
    spec, _, view = read_model(save(folder, foreign.mobilenet("timm"), {"model_type": "mobilenet_v2"}))
    assert (spec.normalisation.std, view.crop, view.crop_fraction) == ((127.5,) * 3, "snapped", 0.875)


@pytest.mark.parametrize(
    ("level", "keys", "names"),
    [
        ("timm", {"labels": ["x", "y", "z"]}, ("x", "y", "z")),
        ("timm", {"label_offset": 1, "label_names": ["y", "z"]}, ("y", "z")),
        ("transformers", {"id2label": None, "label2id": {"z": 2, "x": "0", "y": 1}}, ("x", "y", "z")),
    ],
)
def test_every_key_that_names_classes_is_followed(folder, level, keys, names):
    spec, tensors, _ = read_with(folder, level, keys)
    assert spec.class_names == names
    assert (tensors["head/bias"] == foreign.timms_vit(3)["head.bias"][-len(names) :]).all()


@pytest.mark.parametrize(
    ("logits", "keys", "expected"),
    [
        (
            [2, 1, -3],
            {"problem_type": "multi_label_classification"},
            {"ant": expit(2), "bee": expit(1), "cat": expit(-3)},
        ),
        ([-1.5], {"id2label": {"0": "rust"}}, {"rust": expit(-1.5), "not rust": expit(1.5)}),
    ],
)
def test_sigmoid_heads_give_their_own_probabilities(folder, logits, keys, expected):
    tensors = foreign.transformers_vit(len(logits))
    tensors |= {"classifier.weight": 0 * tensors["classifier.weight"], "classifier.bias": np.float32(logits)}
    Image.new("RGB", (9, 7)).save(folder / "a.png")
    (answer,) = hvdtrain.predict(
        None, folder / "a.png", pretrained=save(folder, tensors, VIT_CONFIG | keys, VIT_PROCESSOR)
    )
    assert {it["name"]: it["probability"] for it in answer["predictions"]} == pytest.approx(expected, abs=1e-6)


TRANSFORMERS_5 = {"encoder.layer": "layers", "attention.output.dense": "attention.o_proj"}
TRANSFORMERS_5 |= {f"attention.{role}": f"{role[0]}_proj" for role in ("query", "key", "value")}
TRANSFORMERS_5 |= {"intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"}
TORCHVISION = {"patch_embed.proj": "conv_proj", "cls_token": "class_token", "pos_embed": "encoder.pos_embedding"}
TORCHVISION |= {"norm.": "encoder.ln.", "head": "heads.head", "blocks.": "encoder.layers.encoder_layer_", "norm": "ln_"}
TORCHVISION |= {"attn.qkv.": "self_attention.in_proj_", "attn.proj": "self_attention.out_proj", "fc1": "0", "fc2": "3"}


@pytest.mark.parametrize(
    ("known", "other", "files"),
    [
        (foreign.transformers_vit(), renamed(foreign.transformers_vit(), TRANSFORMERS_5), (VIT_CONFIG, VIT_PROCESSOR)),
        (foreign.timms_vit(3), renamed(foreign.timms_vit(3), TORCHVISION), (HALVES | {"num_heads": 2},)),
        (foreign.timms_vit(3), renamed(foreign.timms_vit(3), {"head": "head.1"}), (TIMMS_CONFIG,)),
        (foreign.convnext("timm"), foreign.convnext("torchvision"), ()),
        (foreign.mobilenet("timm"), foreign.mobilenet("torchvision"), ()),
    ],
    ids=["transformers 5", "torchvision's ViT", "dropout head", "torchvision's ConvNeXt", "torchvision's MobileNetV2"],
)
def test_each_librarys_names_give_the_same_model(folder, known, other, files):
    assert_same(read_model(save(folder, other, *files)), read_model(save(folder, known, *files)))


def test_a_head_without_a_bias_and_in_bfloat16_is_a_head(folder):
    tensors = {name: it.astype(ml_dtypes.bfloat16) for name, it in foreign.timms_vit(3).items() if name != "head.bias"}
    spec, ours, _ = read_model(save(folder, tensors, TIMMS_CONFIG))
    assert spec.classes == 3 and not ours["head/bias"].any()
    assert (ours["head/kernel"] == tensors["head.weight"].T).all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"classifier.weight": np.ones((3, 8), np.int8)}, "classifier.weight is of type int8"),
        ({"classifier.bias": np.float32([0, np.nan, 0])}, "classifier.bias holds NaN"),
        ({"vit.pooler.dense.bias": np.zeros(8, np.float32)}, "both a head and vit.pooler.dense.bias"),
        (
            {"classifier.2.bias": np.zeros(3, np.float32), "classifier.3.bias": np.zeros(3, np.float32)},
            "a head of several layers",
        ),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused(folder, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_model(save(folder, foreign.transformers_vit() | changes, VIT_CONFIG, VIT_PROCESSOR))


def test_pytorchs_own_files_are_named_for_what_they_are(tmp_path):
    with zipfile.ZipFile(tmp_path / "last.ckpt", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x02\x8a\x0a" + bytes(20))
    for name in ("last.ckpt", "pytorch_model.bin", ""):
        with pytest.raises(InputError, match=r"PyTorch's own format.*safetensors\.torch\.save_model"):
            read_model(str(tmp_path / name))
