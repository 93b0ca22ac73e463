"""Restricts file permissions, so that files derived from private data are as private as that data."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

_NO_MODES = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)  # the errors that chmod gives on FAT and on some mounted shares


@dataclass(frozen=True)
class Readers:
    """Describes who besides the owner may read some data."""

    # For each file or folder that other users cannot access: its group ID, or None if its group has no access either.
    groups: frozenset[int | None] = frozenset()

    @classmethod
    def of(cls, files: Iterable[str | Path], copy: Path) -> "Readers":
        """Returns the users who may read all of `files`.

        A parent folder that also contains `copy` is ignored, because it protects the files and the copy equally.
        """
        groups = set()
        parents = set()
        for path, status in statuses_of(files):
            parents.add(os.path.dirname(path))  # noqa: PTH120  (creating a Path costs more than the call)
            if not status.st_mode & stat.S_IROTH:
                groups.add(status.st_gid if status.st_mode & stat.S_IRGRP else None)
        folders = {folder for name in parents for folder in _way_to(Path(name))}
        for folder in folders - _way_to(copy):
            if not (status := folder.stat()).st_mode & stat.S_IXOTH:
                groups.add(status.st_gid if status.st_mode & stat.S_IXGRP else None)
        return cls(frozenset(groups))

    def restrict(self, path: Path) -> None:
        """Removes everyone else's permissions on `path`. It adds no permissions, so the umask still applies."""
        if not self.groups:
            return
        status = path.stat()
        denied = stat.S_IRWXO if self.groups == {status.st_gid} else stat.S_IRWXO | stat.S_IRWXG
        try:
            path.chmod(stat.S_IMODE(status.st_mode) & ~denied)
        except OSError as error:
            if error.errno not in _NO_MODES:
                raise


OWNER_ONLY = Readers(frozenset([None]))


def statuses_of(paths: Iterable[str | Path]) -> Iterator[tuple[str, os.stat_result]]:
    """Yields each path with its `stat` result, following links.

    Missing files are skipped. The code that reads them reports the error.
    """
    for path in map(str, paths):
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                status = os.lstat(path := os.path.realpath(path))
        except OSError:
            continue
        yield path, status


def _way_to(folder: Path) -> set[Path]:
    real = folder.resolve()
    return {real, *real.parents}
