"""An edited source never passes for the one that was prepared."""

import os
import shutil

import numpy as np
import pytest

from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.errors import InputError
from tests.datasets.writers import encode, tar_of, write_files


def noise(seed):
    """Every seed gives a file of the same size."""
    return encode(np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8), "BMP")


FILES = {f"{'ab'[seed // 10]}/{seed:02}.bmp": noise(seed) for seed in range(20)}
EDITS = {
    "replaced": {"b/19.bmp": noise(99)},
    "swapped between classes": {"a/09.bmp": noise(19), "b/19.bmp": noise(9)},
    "one pixel": {"b/15.bmp": noise(15)[:-1] + bytes([noise(15)[-1] ^ 255])},
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("is_archive", [False, True])
def test_an_edit_that_keeps_sizes_and_times_is_noticed(tmp_path, edit, is_archive):
    def write(files):
        write_files(tmp_path / "source", {"set.tar": tar_of(files)} if is_archive else files)
        for file in (tmp_path / "source").rglob("*"):
            os.utime(file, (0, 0))
        return tmp_path / "source" / ("set.tar" if is_archive else "")

    first = prepare(write(FILES), tmp_path / "data", [16])
    source = write(FILES | EDITS[edit])
    with pytest.raises(InputError, match="edited since"):
        prepare(source, tmp_path / "data", [16])
    assert prepare(source, tmp_path / "data", [16], overwrite=True).contents != first.contents


def test_a_copy_of_the_source_is_the_same_source(tmp_path):
    first = prepare(write_files(tmp_path / "source", FILES), tmp_path / "data", [16])
    assert prepare(shutil.copytree(tmp_path / "source", tmp_path / "copy"), tmp_path / "data", [16]) == first
