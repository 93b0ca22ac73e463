import shutil

import pytest

from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.datasets.shards.staging import stage, warm
from hvdtrain.errors import InputError
from tests.datasets import writers
from tests.datasets.writers import read_files


@pytest.fixture
def data_dir(tmp_path):
    writers.inception_in_folders(tmp_path / "data" / "foreign")
    writers.tfds(tmp_path / "data" / "tfds")
    prepare(tmp_path / "data" / "tfds", tmp_path / "data", [16, 32])
    return tmp_path / "data"


def test_a_staged_copy_is_the_same_set(data_dir, tmp_path):
    folders = ["16", "foreign", "tfds"]
    staged = stage(data_dir, folders, tmp_path / "local")
    assert not (staged / "32").exists()
    for folder in folders:
        copy, original = (open_split(root, folder, "train") for root in (staged, data_dir))
        assert (copy.fingerprint, copy.class_names) == (original.fingerprint, original.class_names)
        assert copy.shards[0].is_relative_to(tmp_path / "local")


def test_staging_again_copies_only_what_is_missing_or_changed(data_dir, tmp_path):
    staged = stage(data_dir, ["foreign"], tmp_path / "local") / "foreign"
    (staged / "train" / "train-00001-of-00002").rename(staged / "train" / ".train-00001-of-00002.0.partial")
    changed = data_dir / "foreign" / "validation" / "validation-00001-of-00002"
    changed.write_bytes(changed.read_bytes() * 2)
    blocks = []
    stage(data_dir, ["foreign"], tmp_path / "local", lambda: blocks.append(1))
    assert len(blocks) == 2
    assert read_files(staged) == read_files(data_dir / "foreign")


def test_staging_checks_the_space_first(data_dir, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="MB are free"):
        stage(data_dir, ["16"], tmp_path / "local")
    assert not list((tmp_path / "local").rglob("train-*"))


def test_warming_reads_every_shard(data_dir):
    shards = open_split(data_dir, "tfds", "train").shards
    blocks = []
    warm(shards, lambda: blocks.append(1))
    assert len(blocks) == len(shards)
    with pytest.raises(InputError, match="gone: cannot be read"):
        warm([data_dir / "gone"])
