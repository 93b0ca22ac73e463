"""An earlier set stays whole until its replacement is."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.datasets.images import decode_rgb
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.errors import InputError
from tests.datasets import writers
from tests.datasets.writers import WNIDS, photo, read_files, write_files

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def source(tmp_path):
    writers.class_folders(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def out(source, tmp_path):
    prepare(source, tmp_path / "out", [8, 16])
    return tmp_path / "out"


def visible_files(folder):
    return {name: content for name, content in read_files(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("overwrite", [True, False])
def test_too_little_space_changes_nothing(source, out, monkeypatch, overwrite):
    (out / "8/train-00000-of-00001").unlink()
    before = read_files(out)
    usage = shutil.disk_usage(out)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="MB are free"):
        prepare(source, out, [8, 16], overwrite=overwrite)
    assert read_files(out) == before


def test_unreadable_images_leave_the_earlier_set(source, out):
    before = visible_files(out)
    write_files(source / "train" / WNIDS[0], {"a.jpg": "", "b.jpg": ""})
    with pytest.raises(InputError, match="2 of 14 train images cannot be read"):
        prepare(source, out, [16], overwrite=True)
    assert visible_files(out) == before
    assert open_split(out, "8", "train").count == 12


def test_a_killed_overwrite_leaves_the_earlier_set_and_continues(source, out, tmp_path, monkeypatch):
    def stop_before_the_shards(function, tasks, on_done):
        if function.__name__ == "write_shard":
            raise KeyboardInterrupt
        return list(map(function, tasks))

    before = visible_files(out)
    prepare(source, tmp_path / "reference", [16, 24], seed=1)
    with pytest.raises(KeyboardInterrupt):
        prepare(source, out, [16, 24], seed=1, overwrite=True, run_tasks=stop_before_the_shards)
    assert visible_files(out) == before

    monkeypatch.delattr("hvdtrain.datasets.prepare.spool._write_records")  # no image is converted twice
    prepare(source, out, [16, 24], seed=1, overwrite=True)
    assert read_files(out) == read_files(tmp_path / "reference")


@pytest.mark.parametrize("moved", [0, 3, 7])
def test_a_kill_while_the_new_set_moves_in_is_continued(source, out, tmp_path, monkeypatch, moved):
    move = shutil.move
    allowed = [True] * moved
    prepare(source, tmp_path / "reference", [16, 24], seed=1)
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(shutil, "move", lambda *paths: allowed.pop() and move(*paths))
        prepare(source, out, [16, 24], seed=1, overwrite=True)
    prepare(source, out, [16, 24], seed=1, overwrite=True)
    assert read_files(out) == read_files(tmp_path / "reference")


def test_a_set_of_version_1_survives_the_same_command(source, tmp_path):
    out = shutil.copytree(FORMATS / "prepared-v1", tmp_path / "out")
    manifest = prepare(source, out, [16])
    assert (manifest.version, manifest.class_names, manifest.left_out) == (1, WNIDS, [])
    assert read_files(out) == read_files(FORMATS / "prepared-v1")


def test_a_set_of_version_2_still_opens(inspect):
    found = inspect(FORMATS / "prepared-v2", "--verify")
    assert (found["class_names"], found["splits"]) == (WNIDS, {"train": 12, "validation": 4})
    assert [(part["path"], part["images"]) for part in found["left_out"]] == [("test/", 1)]


def test_a_set_of_version_3_keeps_its_white():
    split = open_split(FORMATS / "prepared-v3", "8", "validation")
    assert (split.white, split.class_names) == (4095, ("dark", "light"))
    assert sorted(decode_rgb(jpeg).max() for jpeg in split.read(np.arange(split.count))) == [10, 200]


def test_copies_of_a_picture_stay_on_one_side_of_the_cut(tmp_path, inspect, capsys):
    files = {f"{name}/{n}-{copy}.png": photo(0, (name, n)) for name in "ab" for n in range(6) for copy in range(3)}
    files |= {f"c/{copy}.png": photo(0, "c") for copy in range(3)}
    prepare(write_files(tmp_path / "set", files), tmp_path / "out", [8], val_fraction=0.3)
    assert "1 classes have no validation image: c." in capsys.readouterr().err
    train, validation = (
        {files[sample["name"]] for sample in inspect(tmp_path / "out", "--list", split)["samples"]}
        for split in ("train", "val")
    )
    assert (len(train), len(validation), train & validation) == (9, 4, set())
