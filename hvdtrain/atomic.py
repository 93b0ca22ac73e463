"""Atomic writes: a file becomes visible only once it is complete, even after a power cut."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file that replaces `path` once the block has ended without an error.

    A new file's permissions follow the umask. A file that replaces another keeps the old file's group and permissions.
    """
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    mode = 0o600 if path.exists() else 0o666
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            with suppress(FileNotFoundError):
                _copy_access(path.stat(), file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    mode = stat.S_IMODE(old.st_mode)
    try:
        if os.fstat(descriptor).st_gid != old.st_gid:
            os.fchown(descriptor, -1, old.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG  # these permissions were meant for a different group
    with suppress(OSError):  # some mounted buckets and network shares do not support file modes
        os.fchmod(descriptor, mode)


def write_atomically(path: Path, content: bytes | str) -> None:
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if getattr(path, "writes_atomically", False):
        path.write_bytes(content)
        return
    with atomic_file(path) as file:
        file.write(content)


def sync_folder(folder: Path) -> None:
    """Makes the renames inside `folder` durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
