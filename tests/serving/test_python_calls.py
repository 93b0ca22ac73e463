import functools
import json
import os
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import hvdtrain
from tests import user_models
from tests.jobs import small_table


@pytest.fixture(scope="module")
def pictures(tiny_data):
    return sorted(tiny_data.parent.glob("source/val/class1/?.png"))


def test_the_calls_return_what_the_commands_print(cli, trained, pictures, tmp_path):
    assert hvdtrain.evaluate(trained, checkpoint=18) == json.loads(cli("eval", trained, "--json"))
    (tmp_path / "empty.jpg").touch()
    answers = hvdtrain.predict(trained, [*pictures, tmp_path / "empty.jpg"], top_k=2)
    assert answers[:-1] == json.loads(cli("predict", trained, *pictures, "--top_k", 2, "--json"))
    assert answers[-1].keys() == {"file", "error"}


def test_a_run_of_a_nameless_function_is_used_by_passing_it_again(cli, tiny_data, pictures, tmp_path):
    model = functools.partial(user_models.small, width=8)
    run = tmp_path / "run"
    summary = hvdtrain.train(small_table(model=model), data_dir=tiny_data, log_dir=run, max_steps=5, verbosity=0)
    assert hvdtrain.evaluate(run, model=model) == pytest.approx(summary["eval"], abs=1e-5)
    (answer,) = hvdtrain.predict(run, str(pictures[0]), model=model)
    assert sum(it["probability"] for it in answer["predictions"]) == pytest.approx(1)
    session = onnxruntime.InferenceSession(hvdtrain.export(run, model=model, format="onnx"))
    assert session.run(None, {"images": np.zeros((3, 16, 16, 3), np.uint8)})[0].shape == (3, 4)

    moved = json.loads(cli("predict", run, pictures[0], "--model", "tests.user_models:small", "--json"))
    assert moved == [answer]
    with pytest.raises(hvdtrain.InputError, match="pass that function as `model`"):
        hvdtrain.evaluate(run)
    for call in (hvdtrain.evaluate, hvdtrain.export, functools.partial(hvdtrain.predict, images=pictures)):
        with pytest.raises(hvdtrain.InputError, match="has changed since this run began"):
            call(run, model=functools.partial(user_models.small, width=5))


def test_onnx_runtime_is_told_not_to_report_before_it_is_imported(trained, tmp_path, monkeypatch):
    def stop_at_the_import(name, *_):
        if name == "onnxruntime" and "hvdtrain.serving.onnx_export" in sys.modules:
            raise InterruptedError(os.environ.get("ORT_DISABLE_TELEMETRY"))

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for module in ("onnxruntime", "hvdtrain.serving.onnx_export"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=stop_at_the_import), *sys.meta_path])
    with pytest.raises(InterruptedError, match=r"^1$"):
        hvdtrain.export(trained, tmp_path, format="onnx")


@pytest.mark.parametrize(
    ("call", "keywords", "message"),
    [
        (hvdtrain.evaluate, {"chekpoint": 1}, "Did you mean --checkpoint?"),
        (hvdtrain.evaluate, {"pretrained": "x"}, "either a run folder or --pretrained"),
        (hvdtrain.predict, {}, "give images"),
        (hvdtrain.predict, {"images": np.zeros((8, 8, 3))}, "give images"),
        (hvdtrain.predict, {"images": 3}, "give images"),
        (hvdtrain.export, {"format": "tflite"}, "savedmodel"),
    ],
)
def test_a_wrong_keyword_is_explained(trained, call, keywords, message):
    with pytest.raises(hvdtrain.InputError, match=message):
        call(trained, **keywords)
