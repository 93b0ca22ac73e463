import tempfile
from pathlib import Path

import pytest

from tests.launchers.bench import STEPS, Bench, samples
from tests.launchers.machines import Network, require


@pytest.fixture
def bench(tmp_path):
    yield (bench := Bench(tmp_path))
    bench.close()


@pytest.fixture(scope="session")
def straight_run(tmp_path_factory):
    """The run folder of the bench's job on two ranks, never interrupted."""
    bench = Bench(tmp_path_factory.mktemp("straight"))
    try:
        assert bench.launch("-np", "2").finish() == 0
    finally:
        bench.close()
    assert [step for step, _ in samples(bench.run)] == list(range(STEPS))
    return bench.run


@pytest.fixture
def network():
    require("ssh", "sshd", "ssh-keygen", "ss")
    with tempfile.TemporaryDirectory() as folder:
        yield (network := Network(Path(folder)))
        network.close()
