import os

import pytest

from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.shards.staging import stage
from tests.datasets.writers import class_folders


def modes(folder):
    return {file.stat().st_mode & 0o777 for file in folder.rglob("train-*")}


@pytest.mark.parametrize(
    ("closed", "mode", "umask", "expected"),
    [
        ("**/*.*", 0o644, 0o022, 0o644),
        ("**/*.*", 0o600, 0o022, 0o600),
        ("**/*.*", 0o640, 0o022, 0o640),
        ("train", 0o700, 0o022, 0o600),
        ("**/*.*", 0o666, 0o077, 0o600),
    ],
)
def test_copies_are_no_more_readable_than_their_source_or_the_umask(tmp_path, closed, mode, umask, expected):
    class_folders(tmp_path / "source")
    for path in (tmp_path / "source").glob(closed):
        path.chmod(mode)
    before = os.umask(umask)
    try:
        prepare(tmp_path / "source", tmp_path / "data", [16])
        staged = stage(tmp_path / "data", ["16"], tmp_path / "stage")
    finally:
        os.umask(before)
    assert modes(tmp_path / "data") == modes(staged) == {expected}
