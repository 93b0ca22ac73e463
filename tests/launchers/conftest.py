import tempfile
from pathlib import Path

import pytest

from tests.launchers.bench import STEPS, Bench, samples
from tests.launchers.machines import Network, require


@pytest.fixture(autouse=True)
def _not_kept_to_loopback(monkeypatch):
    """An earlier test may have started Horovod in this process, whose settings for one host a launch would pass on."""
    for name in ("NCCL_SOCKET_IFNAME", "OMPI_MCA_pml", "OMPI_MCA_btl", "FI_TCP_IFACE", "UCX_NET_DEVICES"):
        monkeypatch.delenv(name, raising=False)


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
