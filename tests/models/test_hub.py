"""What a config says, and how the weights choose the model."""

import json

import pytest

import hvdtrain
from hvdtrain.models.hub.files import CONFIG_FILE, WEIGHTS_FILE
from hvdtrain.models.pretrained import load_pretrained
from tests import jobs
from tests.models import foreign


@pytest.fixture
def backbone(tmp_path):
    """A ViT of one block and no head, under timm's names."""
    foreign.save(tmp_path / "backbone", foreign.timms_vit(), foreign.TIMMS_CONFIG)
    return tmp_path / "backbone"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "swin"}, "model_type 'swin'"),
        ({"model_type": "dinov2_with_registers"}, "model_type 'dinov2_with_registers'"),
        ({"model_type": "dinov2", "use_swiglu_ffn": True}, "use_swiglu_ffn True"),
        ({"model_type": "vit", "hidden_act": "gelu_new"}, "hidden_act 'gelu_new'"),
        ({"architecture": "convnextv2_tiny"}, "architecture 'convnextv2_tiny'"),
        ({"architecture": "vit_base_patch16_clip_224"}, "architecture 'vit_base_patch16_clip_224'"),
        ({"architecture": "vit_base_patch16_224", "global_pool": "avg"}, "global_pool 'avg'"),
        ({"architecture": "vit_base_patch16_224", "model_args": {"qk_norm": True}}, "qk_norm True"),
    ],
)
def test_a_config_is_refused_before_the_weights_are_looked_for(tmp_path, config, cause):
    (tmp_path / CONFIG_FILE).write_text(json.dumps(config))
    with pytest.raises(hvdtrain.InputError, match=f"its config.json has {cause}"):
        load_pretrained(str(tmp_path))


def test_weights_alone_bring_model_normalisation_and_crop_and_a_resumed_run_needs_none(backbone, tiny_data, tmp_path):
    table = jobs.write_table(tmp_path, jobs.small_table(model="resnet8", eval={"interpolation": "bilinear"}))
    flags = {"pretrained": str(backbone), "data_dir": tiny_data, "log_dir": tmp_path / "run"}
    hvdtrain.train(table, max_steps=1, **flags)
    (backbone / WEIGHTS_FILE).unlink()
    hvdtrain.train(table, max_steps=2, **flags)
    state = jobs.checkpoint(tmp_path / "run").state
    assert (state.step, state.table["model"], state.model["options"]["heads"]) == (2, "vit_ti16", 2)
    assert state.model["normalisation"]["std"] == [63.75] * 3
    assert (state.table["eval"]["crop_fraction"], state.table["eval"]["interpolation"]) == (224 / 248, "bilinear")


def test_a_model_that_was_asked_for_is_not_replaced(cli, backbone, tiny_data, tmp_path):
    words = ["--strategy", jobs.write_table(tmp_path, jobs.small_table()), "--data_dir", tiny_data]
    error = cli(*words, "--log_dir", tmp_path / "run", "--pretrained", backbone, "--model", "resnet8", expect=2)
    assert "holds a vit_ti16, and the model is resnet8" in error


def test_weights_without_a_head_do_not_predict(cli, backbone, tmp_path):
    pictures = jobs.write_pictures(tmp_path / "pictures", {"val": 1})
    assert "has no head" in cli("predict", "--pretrained", backbone, pictures, expect=2)
