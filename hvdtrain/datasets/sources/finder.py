"""Finds the image file that an entry in a list file refers to.

The entry's path may start at any folder above the file, may be in any letter case, and may lack the extension.
"""

import bisect
import functools
import os
import posixpath
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from hvdtrain.datasets.files import AbsentFile, DiskFile, File
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.shards.names import VALIDATION
from hvdtrain.datasets.sources.naming import TEST, split_in, split_kind
from hvdtrain.datasets.sources.trees import Tree, has_image_suffix, normal_name

_LONGEST_PATH = 4096
_STAND_INS: dict[str | None, str] = {VALIDATION: TEST, TEST: VALIDATION}  # val.txt may list images in test/


class Found(NamedTuple):
    file: File
    name: str  # the name in the tree, or the listed path if the file is outside the tree
    split: str | None = None  # the split named by the leading folders that the listed path omits


class Finder:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._on_disk = Path(tree.place).is_dir()
        self._shared_endings: dict[str, dict[str | None, list[str]]] = {}

    def find(self, listed: str, folder: str = "", split: str | None = None) -> Found | None:
        """Returns the file that the path `listed` refers to, or None.

        `folder` is the folder that holds the list. `split` chooses between files of the same name.
        """
        if not 0 < len(listed) <= _LONGEST_PATH:
            return None
        found = self._find(listed, normal_name(listed), folder, split)
        # A URL may contain the path, as in Label Studio's /data/local-files/?d=my%20cat.jpg.
        plain = unquote(listed.replace("\\", "/").rpartition("?d=")[2].partition("?")[0])
        return found or (self._find(plain, normal_name(plain), folder, split) if plain not in ("", listed) else None)

    def _find(self, listed: str, path: str, folder: str, split: str | None) -> Found | None:
        files = self._tree.files
        if folder and (name := posixpath.normpath(f"{folder}/{path}")) in files:
            return Found(files[name], name, _split_of(folder))
        for name in (listed, path):
            if name in files:
                return Found(files[name], name)
        if self._on_disk and listed.startswith(("/", "..")):
            outside = str(Path(self._tree.place, folder, listed))
            if os.path.isfile(outside):  # noqa: PTH113  (a Path raises for a name that is too long)
                name = os.path.relpath(outside, self._tree.place)
                return Found(files[name], name) if name in files else Found(DiskFile(outside), path)
        if by_split := self._ending_with(path.lower()):
            return self._choose(listed, by_split, split_kind(split))
        return self._at_end_of(path.lower())

    def _choose(self, listed: str, by_split: dict[str | None, list[str]], split: str | None) -> Found:
        preferred = [kind for kind in (split, _STAND_INS.get(split, split)) if kind in by_split]
        chosen = {kind: by_split[kind] for kind in preferred[:1]} or by_split
        names = [name for group in chosen.values() for name in group[:3]]
        if len(names) > 1:
            cause = f"could be {some_of(names, 3)}; list its whole path"
            return Found(AbsentFile(f"{self._tree.place}/{listed}", cause), listed)
        return Found(self._tree.files[names[0]], names[0], next(iter(chosen)))

    def _ending_with(self, path: str) -> dict[str | None, list[str]]:
        if path in self._shared_endings:
            return self._shared_endings[path]
        # `0` is the character after `/`.
        start, end = (bisect.bisect_left(self._backwards, (path[::-1] + mark,)) for mark in "/0")
        by_split = defaultdict(list)
        for backwards, name in self._backwards[start:end]:
            by_split[_split_of(backwards[: len(path) : -1])].append(name)
        if end - start > 1:
            self._shared_endings[path] = by_split
        return by_split

    def _at_end_of(self, path: str) -> Found | None:
        """Finds the file whose name is the longest suffix of `path`. This resolves paths from another machine."""
        while path := path.partition("/")[2]:
            key = f"{path[::-1]}/"
            at = bisect.bisect_left(self._backwards, (key,))
            for backwards, name in self._backwards[at : at + 1]:
                if backwards == key and len(name) == len(path):
                    return Found(self._tree.files[name], name)
        return None

    @functools.cached_property
    def _backwards(self) -> list[tuple[str, str]]:
        """Returns (reversed path, name) pairs, sorted so that paths with the same ending are adjacent."""
        keys = [(f"/{name.lower()}", name) for name in self._tree.files]
        keys += [(key.rpartition(".")[0], name) for key, name in keys if has_image_suffix(name)]
        return sorted((key[::-1], name) for key, name in keys)


def _split_of(folder: str) -> str | None:
    """Returns the split of the outermost folder that names one, because an inner class may be called `train`."""
    return split_kind(next(filter(None, map(split_in, folder.split("/"))), None))
