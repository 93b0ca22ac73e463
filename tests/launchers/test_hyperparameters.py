import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain.errors import InputError
from hvdtrain.launchers.hyperparameters import training_flags
from hvdtrain.launchers.sagemaker import read_container


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("7", "7"),
        (7, "7"),
        ('"7"', "7"),
        ("1e-4", "1e-4"),
        ("007", "007"),
        ("-1", "-1"),
        ("True", "true"),
        ('"False"', "false"),
        (True, "true"),
        ("'my table.yaml'", "my table.yaml"),
        ("it's", "it's"),
        ("[2, 5]", "2,5"),
        ("(2, 5)", "2,5"),
        ("2,5", "2,5"),
    ],
)
def test_values_as_each_client_writes_them(tmp_path, value, text):
    assert training_flags({"name": value}, tmp_path) == [f"--name={text}"]


def test_sagemakers_own_keys_and_empty_values_are_left_out(tmp_path):
    given = {"sagemaker_job_name": '"a"', "_tuning_objective_metric": "x", "a": "None", "b": None, "c": "", "seed": "0"}
    assert training_flags(given, tmp_path) == ["--seed=0"]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")), st.sampled_from([str, repr, json.dumps]))
def test_a_path_survives_every_encoding(tmp_path_factory, name, encode):
    path = f"/data/{name}/set"
    assert training_flags({"data_dir": encode(path)}, tmp_path_factory.getbasetemp()) == [f"--data_dir={path}"]


def container_with(root, name, content):
    (config := root / "input" / "config").mkdir(parents=True)
    (config / name).write_bytes(content)
    return read_container(root)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    container = container_with(tmp_path, "hyperparameters.json", '{\r\n"seed": "3"\r\n}'.encode(encoding))
    assert container.flags(tmp_path)[-1] == "--seed=3"


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("hyperparameters.json", b'{\n"seed": 3,,}', "line 2: is not JSON"),
        ("hyperparameters.json", b"[1]", "one JSON object"),
        ("hyperparameters.json", b"", "line 1: is not JSON"),
        ("resourceconfig.json", b'{"current_host": "algo-3", "hosts": ["algo-1"]}', "includes `current_host`"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, content, complaint):
    with pytest.raises(InputError, match=f"{name}.*{complaint}"):
        container_with(tmp_path, name, content)


def test_a_lone_channel_is_the_data_whatever_its_name(tmp_path):
    (tmp_path / "input" / "data" / "train").mkdir(parents=True)
    (tmp_path / "input" / "data" / "train-manifest").touch()
    assert f"--data_dir={tmp_path}/input/data/train" in read_container(tmp_path).flags(tmp_path)
