"""The Python calls beyond what their commands do: tables as dicts, models as functions, and plain scripts."""

import functools
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hvdtrain
from tests import jobs, user_models
from tests.jobs import ROOT, small_table, write_pictures, write_table

PHASE = {"epoch": (0, 1), "lr": 0.1, "batch_size": 8, "image_size": 32}


def test_a_dict_means_what_its_file_does(tmp_path):
    table = small_table()
    assert hvdtrain.plan(table, set={"phases.0.lr": 1}) == hvdtrain.plan(
        write_table(tmp_path, table), set="phases.0.lr=1"
    )
    typed = PHASE | {"lr": np.array([0.1, 0.1]), "batch_size": np.int64(8), "data_dir": Path("160")}
    assert hvdtrain.plan([typed]) == hvdtrain.plan({"Phases": [PHASE]})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"phases": [PHASE], "modle": "x"}, "^the table: unknown key 'modle'. Did you mean model?"),
        ({"phases": [PHASE], "seed": {1}}, r"^the table: \{1\} is not a number"),
        ({"phases": [PHASE | {"lr": float("nan")}]}, "^the table.*lr"),
        ({}, "^the table: phases is missing"),
    ],
)
def test_a_bad_dict_is_explained(table, message):
    with pytest.raises(hvdtrain.InputError, match=message):
        hvdtrain.plan(table)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (user_models.small, "tests.user_models:small"),
        (functools.partial(user_models.small, width=4), "tests.user_models:small.<partial>"),
    ],
)
def test_a_function_is_stored_by_its_name(function, name):
    assert hvdtrain.plan([PHASE], model=function)["model"] == name
    assert hvdtrain.plan({"phases": [PHASE], "model": function})["model"] == name


def test_a_built_model_is_refused():
    with pytest.raises(hvdtrain.InputError, match="Give the function that builds it"):
        hvdtrain.plan([PHASE], model=user_models.small(3))


def test_prepare_works_in_a_script_without_a_main_guard(cli, tmp_path):
    write_pictures(tmp_path / "source", {"train": 20})
    table = [PHASE | {"data_dir": "24"}]
    (tmp_path / "script.py").write_text(
        f"import json, sys\nsys.path.insert(0, {str(ROOT)!r})\nimport hvdtrain\n"
        f"print(json.dumps(hvdtrain.prepare('source', 'data', strategy={table}, val_fraction=0.2, workers=2)))"
    )
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    command = cli("prepare", tmp_path / "source", tmp_path / "other", "--sizes", 24, "--val_fraction", 0.2, "--json")
    assert json.loads(result.stdout) == json.loads(command)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"size": 24}, "Did you mean --sizes?"), ({"val_fraction": 5}, "a share from 0 to 1"), ({"train": "x"}, "either")],
)
def test_prepare_checks_its_keywords(tmp_path, keywords, message):
    with pytest.raises(hvdtrain.InputError, match=message):
        hvdtrain.prepare(tmp_path, tmp_path / "data", **keywords)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_the_run_and_then_reaches_the_caller(tmp_path, number, raised):
    def callback(record):
        if record["step"] == 0:
            signal.raise_signal(number)

    flags = {"log_dir": tmp_path, "verbosity": 0, "tensorboard": False, "max_steps": 9}
    with pytest.raises(raised):
        hvdtrain.train("mlp-synthetic", callback, **flags)
    assert jobs.summary(tmp_path)["reason"] == number.name
    assert 0 < jobs.checkpoint(tmp_path).state.step < 9
    assert hvdtrain.train("mlp-synthetic", **flags)["step"] == 9


@pytest.mark.parametrize("name", ["sgd", "SGD", "sgd_momentum"])
def test_sgd_is_told_its_names(name):
    with pytest.raises(hvdtrain.InputError, match="SGD has two names here: `momentum`, or `nesterov`"):
        hvdtrain.plan({"phases": [PHASE], "optimizer": name})
