"""Reads a folder of shards in an object store. The index is fetched at once, and each shard when first needed."""

import fnmatch
import hashlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hvdtrain.datasets.files import DiskFile
from hvdtrain.datasets.locks import writing
from hvdtrain.datasets.modes import OWNER_ONLY
from hvdtrain.datasets.paths import require_existing, require_local
from hvdtrain.datasets.shards import tfds, tfrecord
from hvdtrain.datasets.shards.folder import SCAN_VERSION, UNFINISHED_NAME, ShardFolder, unfinished
from hvdtrain.datasets.shards.index import INDEX_NAME, Index, OnProgress
from hvdtrain.datasets.shards.names import SPLIT_SPELLINGS, is_shard, missing_shard
from hvdtrain.locations import cache_dir
from hvdtrain.stores.client import Entry
from hvdtrain.stores.path import StorePath
from hvdtrain.stores.transfers import fetch, in_parallel

_CACHE_VERSION = 1
_FIX = "Make room, or set HVDTRAIN_CACHE, or --stage_dir in training, to a folder that can hold the shards."
_DESCRIPTIONS = (INDEX_NAME, "index-*.bin", *tfds.METADATA_FILES)


def open_folder(path: Path, stage_dir: Path | None = None) -> ShardFolder:
    return FetchedFolder(path, stage_dir) if isinstance(path, StorePath) else ShardFolder(path)


@dataclass(frozen=True)
class Fetcher:
    """Downloads a file when called. Each file is downloaded once, however many of a host's threads or processes ask."""

    remote: StorePath
    local: Path
    objects: dict[str, Entry]

    def __call__(self, file: Path) -> None:
        if file.exists():
            return
        name = file.relative_to(self.local).as_posix()
        source = self.remote / name

        def check_records(stream: BinaryIO) -> None:
            for _ in tfrecord.read_records(stream, source):
                pass

        with writing(self.local, _FIX):
            try:
                fetch(source, self.objects[name], file, check_records if is_shard(name) else None)
            except FileNotFoundError as error:
                raise missing_shard(source) if error.filename == str(source) else error from None

    def bytes_missing(self, file: Path) -> int:
        return 0 if file.exists() else self.objects[file.relative_to(self.local).as_posix()].size


class FetchedFolder(ShardFolder):
    fetch: Fetcher

    def __init__(self, path: StorePath, stage_dir: Path | None) -> None:
        listed = _objects_in(path)
        if INDEX_NAME not in listed and path.key and (path.parent / UNFINISHED_NAME).is_file():
            raise unfinished(path)
        if not listed:
            require_existing(path)
        descriptions = [name for name in listed if any(fnmatch.fnmatchcase(name, it) for it in _DESCRIPTIONS)]
        self._objects = {name: listed[name] for name in sorted([*descriptions, *filter(is_shard, listed)])}
        self.path = path
        self.local = self._cache(path, stage_dir)
        self.fetch = Fetcher(path, self.local, self._objects)
        in_parallel(self.file, descriptions)
        self._recognise(list(self._objects))

    def file(self, name: str) -> DiskFile:
        self.fetch(self.local / name)
        return super().file(name)

    def size_of(self, name: str) -> int | None:
        return self._objects[name].size if name in self._objects else None

    def _scan(self, on_progress: OnProgress | None) -> Index:
        in_parallel(self.file, self.files(), on_progress)
        return super()._scan(on_progress)

    def _identity(self) -> Iterator[object]:
        yield SCAN_VERSION, self.local.parts[-2:]

    def _cache(self, path: StorePath, stage_dir: Path | None) -> Path:
        """Creates and returns the local cache folder, and deletes outdated copies.

        The folder's name depends on the objects' versions, so that shards of a set and of its replacement never mix.
        """
        if stage_dir:
            require_local(stage_dir)
        copies = (stage_dir or cache_dir() / "shards") / f"hvdtrain-{path.local_name()}"
        versions = hashlib.sha256(ascii([(name, *entry) for name, entry in self._objects.items()]).encode())
        own = copies / f"v{_CACHE_VERSION}-{versions.hexdigest()[:12]}"
        with writing(copies, _FIX):
            for outdated in {*copies.glob("v*-*")} - {own}:
                shutil.rmtree(outdated, ignore_errors=True)
            own.mkdir(parents=True, exist_ok=True)
            OWNER_ONLY.restrict(copies)  # other users of this host may lack the credentials for the bucket
        return own


def _objects_in(folder: StorePath) -> dict[str, Entry]:
    """Returns the objects in the folder and in its train/ and validation/ subfolders, like `names_in`."""
    objects = folder.objects(recursive=False)
    if INDEX_NAME not in objects:
        for inner in folder.iterdir():
            if any(inner.name.lower() in words for words in SPLIT_SPELLINGS.values()):
                objects |= {f"{inner.name}/{name}": entry for name, entry in inner.objects(recursive=False).items()}
    return objects
