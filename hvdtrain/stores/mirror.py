"""Keeps a folder in a store equal to one on a disk. It removes only objects whose files it has seen go."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdtrain.atomic import PARTIAL_SUFFIX
from hvdtrain.stores.client import Entry
from hvdtrain.stores.path import Guard, StorePath
from hvdtrain.stores.transfers import fetch, in_parallel

Stamp = tuple[int, int, int]  # inode, size, time


class Mirror:
    """Files go by their names within the folder. Links and partial files stay on the disk, as do the `private` ones."""

    def __init__(self, local: Path, remote: StorePath, private: Iterable[str], guard: Guard) -> None:
        self._local, self._remote, self._private, self._guard = local, remote, {*private}, guard
        self._sent: dict[str, Stamp | None] = {}

    def objects(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self._remote.objects().items() if self._is_mirrored(name)}

    def pull(self, objects: dict[str, Entry]) -> None:
        in_parallel(lambda name: fetch(self._remote / name, objects[name], self._local / name), [*objects])
        self._sent |= {name: _stamp(self._local / name) for name in objects}

    def pull_again(self, objects: dict[str, Entry]) -> bool:
        """Returns whether the same bytes came as before."""
        before = [_digest(self._local / name) for name in objects]
        for name in objects:
            (self._local / name).unlink()
        self.pull(objects)
        return before == [_digest(self._local / name) for name in objects]

    def stand_in(self, names: Iterable[str]) -> None:
        """An empty file takes each object's place, so that it can be listed and deleted without being downloaded."""
        for name in names:
            (file := self._local / name).parent.mkdir(parents=True, exist_ok=True)
            file.touch()
            self._sent[name] = _stamp(file)

    def abandon(self, names: Iterable[str]) -> None:
        """These objects count as gone from the disk."""
        self._sent |= dict.fromkeys(names)

    def push(self, order: Callable[[str], tuple[object, ...]], on_progress: Callable[[], None]) -> set[str]:
        """Uploads the changes up to one moment, an object at a time. Returns all names of that moment."""
        with self._snapshot() as (names, changed):
            for name in sorted(changed, key=order):
                stamp = _stamp(changed[name])  # first, since a log may grow meanwhile
                (self._remote / name).upload(changed[name], self._guard)
                self._sent[name] = stamp
                on_progress()
        return names

    def gone(self, names: set[str]) -> set[str]:
        return self._sent.keys() - names

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self._remote / name).delete(self._guard)
            del self._sent[name]

    def files(self) -> set[str]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self._local) for name in names)
        names = (path.relative_to(self._local).as_posix() for path in paths if not path.is_symlink())
        return set(filter(self._is_mirrored, names))

    @contextmanager
    def _snapshot(self) -> Iterator[tuple[set[str], dict[str, Path]]]:
        """Hard links keep files that are deleted while they wait, so that even a slow line gets whole sets through."""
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

    def _is_mirrored(self, name: str) -> bool:
        return name not in self._private and not any(part.endswith(PARTIAL_SUFFIX) for part in name.split("/"))


def _digest(file: Path) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def _stamp(file: Path) -> Stamp:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
