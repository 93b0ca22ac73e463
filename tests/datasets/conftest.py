import json

import pytest


@pytest.fixture(autouse=True)
def index_cache(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HVDTRAIN_CACHE", str(cache))
    return cache


@pytest.fixture
def real_data(shared):
    return shared / "data"


@pytest.fixture
def inspect(cli):
    return lambda *words: json.loads(cli("inspect", *words, "--json"))


@pytest.fixture
def refusal(cli):
    """Runs a command that must end with exit code 2, and returns its message."""
    return lambda *words: cli(*words, expect=2).partition("hvdtrain: error: ")[2]
