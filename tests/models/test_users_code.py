"""A user's model function is imported only when the user names it, and must be the one that the run began with."""

import json
import re
import shutil
import sys
import textwrap

import keras
import numpy as np
import pytest
from keras import layers

import hvdtrain
from hvdtrain import InputError
from hvdtrain.models.fingerprint import check_model_unchanged, model_fingerprint
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.strategy import user_code
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.user_code import TRUSTED_CODE, registering, require_named_by_user
from tests import user_models
from tests.jobs import ROOT, small_table

CODE = """
    import keras

    def net(classes):
        body = [keras.layers.Conv2D(4, 1, activation="{}"), keras.layers.GlobalMaxPooling2D()]
        return keras.Sequential([keras.Input((None, None, 3)), *body, keras.layers.Dense(classes)])
"""
NAME = "strangers_code:net"
PHASES = [{"epoch": [0, 1], "lr": 0.01, "batch_size": 5, "image_size": 8}]


@pytest.fixture(scope="module")
def home(tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stranger")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        write_code(folder, "relu")
        train(tiny_data, folder / "run", model=NAME)
        assert hvdtrain.evaluate(folder / "run")  # this program has named the function
        yield folder


@pytest.fixture(autouse=True)
def _another_program(monkeypatch):
    monkeypatch.setattr(user_code, "_named_by_user", set())


def write_code(folder, activation):
    (folder / "strangers_code.py").write_text(textwrap.dedent(CODE.format(activation)))
    sys.modules.pop("strangers_code", None)


def train(data, log_dir, steps=1, **keys):
    table = {"ranks": 1, "phases": PHASES, "every_phase": {"data_dir": "24"}} | keys
    return hvdtrain.train(table, data_dir=data, log_dir=log_dir, max_steps=steps, verbosity=0)


def test_no_command_imports_a_function_that_only_a_run_names(home, tiny_data, tmp_path):
    write_code(home, "relu")
    run = home / "run"
    picture = next(tiny_data.parent.rglob("*.png"))
    for call in (
        lambda: hvdtrain.evaluate(run),
        lambda: hvdtrain.export(next(run.glob("checkpoints/step-*")), tmp_path / "out"),
        lambda: hvdtrain.predict(run, picture, model="resnet8"),
        lambda: hvdtrain.predict(None, picture, pretrained=str(run)),
        lambda: train(tiny_data, tmp_path / "tuned", pretrained=str(run)),
        lambda: train(tiny_data, tmp_path / "taught", model="tests.user_models:small", teacher=str(run)),
        lambda: train(tiny_data, run, pretrained="any/weights"),  # resumes, and leaves the model to the folder
    ):
        with pytest.raises(InputError, match=f"imports only code that you name.*--model {NAME}"):
            call()
        assert "strangers_code" not in sys.modules
    assert hvdtrain.predict(None, picture, pretrained=str(run), model=NAME)[0]["predictions"]


def test_the_environment_names_a_function_or_its_whole_module(monkeypatch):
    monkeypatch.setenv(TRUSTED_CODE, "lab.nets, mine:net,")
    for name in ("lab.nets:any", "mine:net", "resnet8"):
        require_named_by_user(name, "run")
    for name in ("lab.nets.other:any", "lab:any", "mine:other", ":net"):
        with pytest.raises(InputError, match="only code that you name"):
            require_named_by_user(name, "run")
    with pytest.raises(InputError, match="--model MODULE:FUNCTION"):
        require_named_by_user("a:b; echo", "run")


def test_an_edited_function_is_neither_scored_nor_resumed_nor_a_teacher(home, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setenv(TRUSTED_CODE, NAME)
    write_code(home, "softplus")
    for call in (
        lambda: hvdtrain.evaluate(home / "run"),
        lambda: train(tiny_data, home / "run", steps=2, model=NAME),
        lambda: train(tiny_data, tmp_path, model="tests.user_models:small", teacher=str(home / "run")),
    ):
        with pytest.raises(InputError, match=f"model {NAME} has changed since this run began, in the output of layer"):
            call()


def halved(x):
    return x / 2


def network(first=halved, activation="relu", pool=layers.MaxPooling2D, rate=0.1, l2=0.0, skip=True, noisy=False):
    def build(classes):
        images = keras.Input((None, None, 3))
        x = stem = layers.Conv2D(8, 3, padding="same")(layers.Lambda(first, output_shape=lambda it: it)(images))
        for _ in range(6):
            x = layers.Conv2D(8, 3, padding="same", use_bias=False)(layers.Activation(activation)(x))
            x = layers.BatchNormalization()(x)
        x = layers.GlobalAveragePooling2D()(pool(2)(x + stem if skip else x))
        x = layers.Dropout(rate)(x, training=True) if noisy else layers.Dropout(rate)(x)
        return keras.Model(images, layers.Dense(classes, kernel_regularizer=keras.regularizers.L2(l2))(x))

    return build


def check_edit(before, after, to_train):
    with registering(before) as name:
        stored = json.loads(json.dumps(model_fingerprint(ModelSpec(name, ("a", "b")), (8, 8, 3))))
    with registering(after) as name:
        check_model_unchanged(ModelSpec(name, ("a", "b")), stored, "run", to_train)


@pytest.mark.parametrize(
    "edit",
    [
        {"first": lambda x: x[..., ::-1] / 2},
        {"activation": "relu6"},
        {"pool": layers.AveragePooling2D},
        {"skip": False},
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_an_edit_that_keeps_every_tensor_is_noticed(edit):
    with pytest.raises(InputError, match="has changed"):
        check_edit(network(), network(**edit), to_train=False)


@pytest.mark.parametrize(("edit", "named"), [({"rate": 0.2}, "dropout rates"), ({"l2": 1e-4}, "regularisers")])
def test_an_edit_to_training_alone_stops_only_a_resume(edit, named):
    check_edit(network(), network(**edit), to_train=False)
    with pytest.raises(InputError, match=named):
        check_edit(network(), network(**edit), to_train=True)


def test_other_code_that_computes_the_same_and_a_random_model_are_unchanged():
    check_edit(network(), network(first=lambda x: 0.1 * x * 5), to_train=True)
    check_edit(network(noisy=True), network(noisy=True), to_train=True)
    check_edit(user_models.Subclassed, user_models.Subclassed, to_train=True)


def test_layers_that_the_user_still_holds_keep_their_weights():
    backbone = user_models.without_dropout(4)
    before = backbone.get_weights()

    def build(classes):
        return keras.Sequential([backbone, layers.Dense(classes)])

    check_edit(build, build, to_train=True)
    np.testing.assert_equal(backbone.get_weights(), before)


def test_the_current_folder_is_searched_only_for_the_module_that_was_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_code(tmp_path, "relu")
    build_model(ModelSpec("tests.user_models:small", ("a", "b")))
    assert str(tmp_path) not in sys.path
    build_model(ModelSpec(NAME, ("a", "b")))
    assert sys.path[-1] == str(tmp_path)


def test_stored_options_cannot_describe_an_object_for_keras_to_load():
    activation = {"module": "keras.utils", "class_name": "function", "config": "get_file"}
    with pytest.raises(InputError, match="classifier_activation is a mapping"):
        build_model(ModelSpec("MobileNet", ("a", "b"), options={"classifier_activation": activation}))


def test_finetune_imports_no_function_that_only_the_folders_table_names(tmp_path):
    release = ROOT / "tests/formats/release-0.1"
    run = shutil.copytree(release / "finetuned", tmp_path / "run")
    table = run / "table.yaml"
    table.write_text(re.sub(r"(?m)^model: .*", f"model: {NAME}", table.read_text()))
    request = json.loads((run / "table.yaml.tuning.json").read_text())["request"]
    with pytest.raises(InputError, match=r"table\.yaml: .*imports only code that you name"):
        hvdtrain.finetune(run / "data", log_dir=run, **{key: it for key, it in request.items() if it})


class OwnStep(user_models.Subclassed):
    def compute_loss(self, *given, **named):
        return 0


def build_compiled(loss, kind=user_models.without_dropout, loss_of_table="softmax", **keys):
    def build(classes):
        model = kind(classes)
        model.compile("adam", loss)
        return model

    with registering(build) as name:
        return build_model(
            ModelSpec(name, ("a", "b"), (8, 8, 3)), table=stored_table(small_table(loss=loss_of_table, **keys))
        )


@pytest.mark.parametrize(
    ("loss", "more", "cause"),
    [
        (keras.losses.CategoricalFocalCrossentropy(), {}, "the loss CategoricalFocalCrossentropy"),
        (keras.losses.CategoricalCrossentropy(label_smoothing=0.1), {}, "the loss CategoricalCrossentropy"),
        ("hinge", {"kind": user_models.Subclassed}, "the loss hinge"),
        ("categorical_crossentropy", {"loss_of_table": "bce"}, "the loss categorical_crossentropy"),
        (None, {"kind": OwnStep}, "a compute_loss of its own"),
    ],
)
def test_a_loss_that_the_trainer_would_ignore_is_refused(loss, more, cause):
    with pytest.raises(InputError, match=cause):
        build_compiled(loss, **more)


def test_a_model_compiled_with_the_tables_loss_trains():
    assert build_compiled("sparse_categorical_crossentropy").outputs
    assert build_compiled(keras.losses.CategoricalCrossentropy(True, 0.1), label_smoothing=0.1).outputs
