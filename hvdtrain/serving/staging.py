"""A hidden folder in which an export is written before it is renamed into place."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdtrain.atomic import PARTIAL_SUFFIX
from hvdtrain.file_locks import try_lock

_PREFIX = ".export-"
_LOCK = "lock"


@contextmanager
def staging_folder(out_dir: Path) -> Iterator[Path]:
    """Yields an empty folder on the same disk as `out_dir`, after removing any that killed exports left behind.

    A running export holds a lock on its folder, so that other exports do not remove it."""
    out_dir.mkdir(parents=True, exist_ok=True)
    for left in out_dir.glob(f"{_PREFIX}*{PARTIAL_SUFFIX}"):
        with suppress(OSError), (left / _LOCK).open("r+") as lock:
            if try_lock(lock):
                shutil.rmtree(left)
    holder = Path(tempfile.mkdtemp(PARTIAL_SUFFIX, _PREFIX, out_dir))
    try:
        with (holder / "new").open("w") as lock:
            try_lock(lock)
            (holder / "new").rename(holder / _LOCK)  # other exports see the lock file only once it is locked
            (holder / "files").mkdir()
            yield holder / "files"
    finally:
        shutil.rmtree(holder, ignore_errors=True)
