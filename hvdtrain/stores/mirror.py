"""Keeps a copy of a folder up to date, in an object store or on another disk.

A file is removed from the copy only if the mirror has seen it disappear from the local folder.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdtrain.atomic import PARTIAL_SUFFIX

Stamp = tuple[int, int, int]  # inode, size and modification time


class Mirror:
    """Tracks which files of a local folder have been sent to its copy, by their names within the folder.

    Links, partial files and private files are not copied.
    """

    def __init__(
        self,
        local: Path,
        send: Callable[[str, Path], None],
        remove: Callable[[str], None],
        is_private: Callable[[str], bool],
    ) -> None:
        """`send(name, file)` writes a file to the copy, and `remove(name)` deletes a file from the copy."""
        self._local = local
        self._send = send
        self._remove = remove
        self._is_private = is_private
        self._sent: dict[str, Stamp | None] = {}

    def note_received(self, names: Iterable[str]) -> None:
        """Records that these files have come from the copy, so that they are not sent back."""
        self._sent |= {name: _stamp(self._local / name) for name in names}

    def stand_in(self, names: Iterable[str]) -> None:
        """Creates an empty local file for each object, so that it can be listed and deleted without a download."""
        for name in names:
            (file := self._local / name).parent.mkdir(parents=True, exist_ok=True)
            file.touch()
            self._sent[name] = _stamp(file)

    def abandon(self, names: Iterable[str]) -> None:
        """Marks these objects as gone from the local disk, so that `gone` reports them."""
        self._sent |= dict.fromkeys(names)

    def push(self, order: Callable[[str], tuple[object, ...]], on_progress: Callable[[], None]) -> set[str]:
        """Sends the changed files of a snapshot of the folder, one at a time. Returns all names in the snapshot."""
        with self._snapshot() as (names, changed):
            for name in sorted(changed, key=order):
                stamp = _stamp(changed[name])  # taken before sending, because a log may grow meanwhile
                self._sent[name] = None  # so that a half-sent file is later sent again or deleted
                self._send(name, changed[name])
                self._sent[name] = stamp
                on_progress()
        return names

    def gone(self, names: set[str]) -> set[str]:
        return self._sent.keys() - names

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._remove(name)
            del self._sent[name]

    def files(self) -> set[str]:
        return files_in(self._local, self.is_mirrored)

    @contextmanager
    def _snapshot(self) -> Iterator[tuple[set[str], dict[str, Path]]]:
        """Yields the names of all files, and a hard link to each changed file.

        The links preserve files that are deleted while they wait to be sent, so that complete sets of files arrive even
        over a slow connection.
        """
        links = self._local / f".uploads{PARTIAL_SUFFIX}"
        try:
            while True:
                shutil.rmtree(links, ignore_errors=True)
                links.mkdir()
                names = self.files()
                with suppress(FileNotFoundError):
                    due = [name for name in names if _stamp(self._local / name) != self._sent.get(name)]
                    changed = {name: links / str(number) for number, name in enumerate(due)}
                    for name, link in changed.items():
                        link.hardlink_to(self._local / name)
                    if names == self.files():
                        break
            yield names, changed
        finally:
            shutil.rmtree(links, ignore_errors=True)

    def is_mirrored(self, name: str) -> bool:
        return not (self._is_private(name) or any(part.endswith(PARTIAL_SUFFIX) for part in name.split("/")))


def files_in(folder: Path, is_wanted: Callable[[str], bool]) -> set[str]:
    """Returns the names of the files below a folder, without links."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return set(filter(is_wanted, (path.relative_to(folder).as_posix() for path in paths if not path.is_symlink())))


def _stamp(file: Path) -> Stamp:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
