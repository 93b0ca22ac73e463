"""A lock that lets one process at a time work in a folder. It is released however its holder exits."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.file_locks import try_lock

LOCK_NAME = ".lock"
_POLL_SECONDS = 0.1


@contextmanager
def locked_folder(folder: Path, fix: str, while_waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """Creates the folder and holds its lock. `fix` is the advice to show if the folder cannot be written."""
    with writing(folder, fix):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / LOCK_NAME).open("ab") as lock:
            # If the file system has no locks, the work is at worst done twice, because every write is atomic.
            while try_lock(lock) is False:
                if while_waiting:
                    while_waiting()
                time.sleep(_POLL_SECONDS)
            yield


@contextmanager
def writing(folder: Path, fix: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror or error}. {fix}") from error
