"""Downloads that resume after a kill, and parallel transfers."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import TimeoutError as StillRunning
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import BinaryIO, TypeVar

from hvdtrain.atomic import PARTIAL_SUFFIX
from hvdtrain.errors import InputError
from hvdtrain.file_locks import try_lock
from hvdtrain.stores.client import Entry
from hvdtrain.stores.path import StorePath

Item = TypeVar("Item")

_AT_ONCE = 16
_POLL_SECONDS = 0.1


def fetch(source: StorePath, entry: Entry, target: Path, check: Callable[[BinaryIO], None] | None = None) -> None:
    """Downloads `source` to `target`, which appears only once it is complete and checked.

    If several callers ask for it at once, one downloads it and the others wait. Only the file's owner may read it,
    because other users may not have credentials for the bucket.
    """
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
    with os.fdopen(os.open(partial, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        while try_lock(file) is False:  # without file locks, two callers just write the same bytes at the same offsets
            time.sleep(_POLL_SECONDS)
        if not target.exists():
            try:
                _complete(source, entry, file, check)
            except InputError:  # a power cut may have corrupted the part that an earlier process left
                file.truncate(0)
                _complete(source, entry, file, check)
            os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                partial.rename(target)
        partial.unlink(missing_ok=True)


def _complete(source: StorePath, entry: Entry, file: BinaryIO, check: Callable[[BinaryIO], None] | None) -> None:
    file.seek(0, os.SEEK_END)
    source.download(file, entry)
    if file.tell() != entry.size:
        raise InputError(f"{source}: has {file.tell():,} bytes, but is listed with {entry.size:,}. Upload it again.")
    file.seek(0)
    if check:
        check(file)


def written_through_disk(folder: StorePath, write: Callable[[Path], object], last: str) -> None:
    """Calls `write` on a temporary folder and uploads the result, for libraries that write only to disks.

    The file named `last` is uploaded after the others, because readers take it as the sign that all are there.
    """
    with tempfile.TemporaryDirectory(prefix="hvdtrain-") as scratch:
        write(local := Path(scratch))
        names = [path.relative_to(local).as_posix() for path in local.rglob("*") if path.is_file()]
        in_parallel(lambda name: (folder / name).upload(local / name), [name for name in names if name != last])
        (folder / last).upload(local / last)


def in_parallel(
    transfer: Callable[[Item], object], items: Sequence[Item], while_waiting: Callable[[], None] | None = None
) -> None:
    """Runs `transfer` on the items in parallel, starting them in order.

    The threads are daemons, so that an outage cannot prevent the process from exiting.
    """
    with ThreadPool(max(1, min(_AT_ONCE, len(items)))) as pool:
        results = pool.imap_unordered(transfer, items)
        left = len(items)
        while left:
            with suppress(StillRunning):
                results.next(5 * _POLL_SECONDS)
                left -= 1
            if while_waiting:
                while_waiting()
