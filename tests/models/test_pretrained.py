import csv
import json

import keras
import numpy as np
import pytest
import safetensors.numpy

import hvdtrain
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.models.hub.files import WEIGHTS_FILE
from hvdtrain.models.pretrained import load_pretrained, transplant
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from tests import jobs
from tests.jobs import small_table
from tests.replicas import replica_for


@pytest.fixture(scope="module")
def timm_file(shared):
    """Real data is the sign that downloads are welcome."""
    import huggingface_hub

    return huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", WEIGHTS_FILE)


@pytest.mark.long
def test_microsofts_resnet50_predicts_what_it_does_in_pytorch(cli, shared, photos):
    with (shared / "reference/resnet50-top5.csv").open() as file:
        reference = {str(photos / row["file"]): int(row["top1"]) for row in csv.DictReader(file)}
    results = json.loads(cli("predict", "--pretrained", "microsoft/resnet-50", photos, "--json"))
    assert len(results) == 250
    assert sum(result["predictions"][0]["label"] == reference[result["file"]] for result in results) >= 245


@pytest.mark.ranks
@pytest.mark.long
def test_a_subset_is_scored_with_its_indices_among_the_thousand(photos, timm_file, tmp_path):
    prepare(photos, tmp_path / "data", [256])
    words = ["eval", "--pretrained", timm_file, "--data_dir", tmp_path / "data", "--json"]
    one, two = (json.loads(jobs.Job(words, ranks=ranks).finish().output) for ranks in (1, 2))
    assert one == pytest.approx(two, abs=1e-5)
    assert one["count"] == 250 and one["top1"] > 0.7


def test_other_classes_get_a_new_head_and_the_sources_preprocessing(tiny_data, timm_file):
    replica = replica_for(small_table(model="resnet18", pretrained=timm_file, blur_pool=True), tiny_data)
    tensors = replica.learner.state.copy_to_host()
    source = safetensors.numpy.load_file(timm_file)
    assert tensors["model/head/kernel"].shape == (512, 4)
    assert (tensors["model/stage4_block2_bn2/moving_variance"] == source["layer4.1.bn2.running_var"]).all()
    assert replica.learner.network.spec.bn_epsilon == 1e-5
    assert replica.learner.network.spec.normalisation.mean == pytest.approx((123.675, 116.28, 103.53))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer2.0.bn1.bias": None}, "stage2_block1_bn1/beta is missing"),
        ({"conv1.weight": np.zeros((64, 3, 3, 3), np.float32)}, r"stem_conv/kernel has shape \(3, 3, 3, 64\)"),
        ({"layer1.0.se.fc1.weight": np.zeros(1, np.float32)}, "is not part of a plain ResNet"),
    ],
)
def test_a_tensor_that_does_not_fit_is_an_error(timm_file, tmp_path, changes, message):
    tensors = {name: it for name, it in (safetensors.numpy.load_file(timm_file) | changes).items() if it is not None}
    safetensors.numpy.save_file(tensors, tmp_path / WEIGHTS_FILE)
    spec = ModelSpec("resnet18", ("a", "b"))
    with pytest.raises(hvdtrain.InputError, match=message):
        transplant(load_pretrained(str(tmp_path)), build_model(spec), spec)


@pytest.mark.parametrize("include_top", [True, False])
def test_a_keras_weights_file(tiny_data, tmp_path, include_top):
    source = keras.applications.MobileNetV2((96, 96, 3), 0.35, include_top, weights=None)
    source.save_weights(file := tmp_path / "imagenet.weights.h5")
    table = small_table(model="MobileNetV2", pretrained=str(file), model_options={"alpha": 0.35}, embedding=2)
    replica = replica_for(table, tiny_data)
    tensors = replica.learner.state.copy_to_host()
    assert (tensors["model/Conv_1/kernel"] == source.get_layer("Conv_1").kernel.numpy()).all()
    assert tensors["model/predictions/kernel"].shape == (2, 4)
    assert replica.learner.network.spec.normalisation.std == (127.5, 127.5, 127.5)


def tiny(classes):
    body = [keras.layers.Conv2D(4, 1), keras.layers.GlobalMaxPooling2D(), keras.layers.Dropout(0.1)]
    return keras.Sequential([keras.Input((None, None, 3)), *body, keras.layers.Dense(classes)])


@pytest.mark.parametrize(("name", "outputs"), [("own.keras", 5), ("own.weights.h5", 1), ("own.h5", 7)])
def test_a_keras_file_keeps_a_head_of_any_size_and_loses_no_tensor(tmp_path, name, outputs):
    source = tiny(outputs)
    target = ModelSpec(f"{__name__}:tiny", ("a", "b", "c"))
    source.compile("adam", "mse", metrics=["auc"])
    source.optimizer.build(source.weights)
    (source.save_weights if "weights" in name else source.save)(tmp_path / name)
    found = load_pretrained(str(tmp_path / name), target)
    assert found.spec.class_names == tuple(map(str, range(max(outputs, 2))))
    assert (found.tensors["dense.0/kernel"][:, -outputs:] == source.layers[-1].kernel.numpy()).all()

    source.add(keras.layers.Dense(9))
    source.save_weights(tmp_path / "deeper.weights.h5")
    with pytest.raises(hvdtrain.InputError, match=r"does not fit model .* have no place"):
        load_pretrained(str(tmp_path / "deeper.weights.h5"), target)


def test_an_earlier_run(tiny_data, tmp_path):
    hvdtrain.train(
        jobs.write_table(tmp_path, small_table(mean="data")), data_dir=tiny_data, log_dir=tmp_path / "run", max_steps=2
    )
    earlier = jobs.checkpoint(tmp_path / "run")
    replica = replica_for(small_table(pretrained=str(tmp_path / "run"), seed=5), tiny_data)
    assert all(
        (replica.learner.state.copy_to_host()[f"model/{name}"] == it).all()
        for name, it in earlier.group("model").items()
    )
    assert replica.learner.network.spec.normalisation.mean == pytest.approx((130, 130, 95), abs=3)
    with pytest.raises(hvdtrain.InputError, match=r"does not fit the model: stem_conv/kernel is missing"):
        replica_for(small_table(pretrained=str(tmp_path / "run"), model="resnet8"), tiny_data)


def test_an_application_that_scales_its_own_input_is_not_normalised_twice(tiny_data):
    normalisation = replica_for(small_table(model="MobileNetV3Small"), tiny_data).learner.network.spec.normalisation
    assert (normalisation.mean, normalisation.std) == ((0, 0, 0), (1, 1, 1))


def test_statistics_that_cannot_be_restored_are_refused(tmp_path):
    keras.applications.EfficientNetB0(weights=None).save_weights(file := tmp_path / "b0.weights.h5")
    with pytest.raises(hvdtrain.InputError, match="Normalization layer"):
        load_pretrained(str(file), ModelSpec("EfficientNetB0", ("a", "b")))
