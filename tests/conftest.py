import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

from hvdtrain.cli import main
from hvdtrain.datasets.prepare.pipeline import prepare
from tests.jobs import write_pictures

# As in a rank: some tests import TensorFlow themselves.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Only tests/gpu is written for a GPU: the others start more ranks than a machine has cards.
VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HVDTRAIN_TRUSTED_CODE"] = "tests.user_models"  # or each `eval` of a test's run would need --model
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each rank compiles hvdtrain again
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


# Tests that use one of these run in the same worker, so that it is made once. Made-up hosts have the same names and
# process numbers in every test, and MPI's files in /tmp would collide.
_GROUPS = {
    "network": "hosts",
    "slurm": "hosts",
    "store": "stores",
    "straight_run": "one machine",
    "straight": "straight",
    "alone": "alone",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        group = next((group for fixture, group in _GROUPS.items() if fixture in item.fixturenames), None)
        if item.get_closest_marker("gpu"):
            group = "gpu"
        elif group is None and not item.get_closest_marker("ranks"):
            group = item.nodeid.partition("::")[0].replace("/", "-")  # for its module's fixtures
        if group:
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVDTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Two mpiruns that make and remove one folder at once can fail each other.
        patch.setenv("OMPI_MCA_orte_tmpdir_base", str(tmp_path_factory.mktemp("mpi")))
        yield


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """A prepared set with one size, 24: 150 training and 101 validation pictures in 4 classes."""
    root = tmp_path_factory.mktemp("tiny")
    prepare(write_pictures(root / "source", {"train": 150, "val": 101}), root / "data", [24])
    return root / "data"


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("HVDTRAIN_TEST_DATA"):
        pytest.skip("needs real data: set HVDTRAIN_TEST_DATA")
    return Path(os.environ["HVDTRAIN_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def torch_python():
    if not os.environ.get("HVDTRAIN_TORCH_PYTHON"):
        pytest.skip("needs timm and transformers: set HVDTRAIN_TORCH_PYTHON")
    return os.environ["HVDTRAIN_TORCH_PYTHON"]


@pytest.fixture(scope="session")
def photos(shared, tmp_path_factory):
    """250 full-size ImageNet photos in val/<wnid>/."""
    root = tmp_path_factory.mktemp("photos")
    with tarfile.open(shared / "data/imagenet-photos.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python lacks it
        archive.extractall(root)
    return root / "imagenet-photos"


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its standard output, or its standard error if it is to fail."""

    def run(*words, expect=0):
        capsys.readouterr()
        code = main([str(word) for word in words])
        output = capsys.readouterr()
        assert code == expect, output.err
        return output.err if expect else output.out

    return run
