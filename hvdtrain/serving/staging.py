"""A hidden folder in which an export is written before it is renamed into place."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdtrain.atomic import PARTIAL_SUFFIX, write_atomically
from hvdtrain.errors import InputError
from hvdtrain.file_locks import try_lock
from hvdtrain.stores.path import StorePath

_PREFIX = ".export-"
_LOCK = "lock"


def replace_files(out_dir: Path, files: Mapping[str, bytes | str | None]) -> None:
    """Writes a model and then the files that describe it. A file whose content is None is only removed.

    The old descriptions go first, so that an interrupted export never leaves a model beside another's class names."""
    contents = {name: content for name, content in files.items() if content is not None}

    def remove_descriptions() -> None:
        for name in list(files)[1:]:
            (out_dir / name).unlink(missing_ok=True)

    try:
        if isinstance(out_dir, StorePath):
            remove_descriptions()
            for name, content in contents.items():
                write_atomically(out_dir / name, content)
            return
        with staging_folder(out_dir) as staged:
            for name, content in contents.items():
                write_atomically(staged / name, content)
            remove_descriptions()
            for name in contents:
                (staged / name).replace(out_dir / name)
    except OSError as error:
        raise InputError(f"{out_dir}: cannot be written: {error.strerror}. Choose another folder.") from error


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
