import json
import os
from pathlib import Path

import pytest

from hvdtrain.cli import main


@pytest.fixture(autouse=True)
def index_cache(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HVDTRAIN_CACHE", str(cache))
    return cache


@pytest.fixture
def real_data():
    if not os.environ.get("HVDTRAIN_TEST_DATA"):
        pytest.skip("HVDTRAIN_TEST_DATA does not name a folder of real data")
    return Path(os.environ["HVDTRAIN_TEST_DATA"]) / "data"


@pytest.fixture
def inspect(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["inspect", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must end with exit code 2, and returns its message."""

    def run(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 2
        return capsys.readouterr().err.partition("hvdtrain: error: ")[2]

    return run
