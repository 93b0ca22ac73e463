"""Reads the splits, index and classes of a folder of TFRecord shards, written by `prepare` or by another tool."""

import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from hvdtrain.datasets.files import DiskFile, reading
from hvdtrain.datasets.labels import Classes, settle_classes
from hvdtrain.datasets.locks import locked_folder
from hvdtrain.datasets.modes import Readers
from hvdtrain.datasets.paths import require_existing, some_of
from hvdtrain.datasets.shards import tfds
from hvdtrain.datasets.shards.index import (
    INDEX_NAME,
    Index,
    OnProgress,
    ShardScan,
    check_count,
    index_files,
    join_scans,
    load_index,
    lost_class_names,
    read_examples,
    replaced_record,
    save_index,
    scan_shard,
    stated_class_names,
)
from hvdtrain.datasets.shards.names import (
    SPLIT_SPELLINGS,
    TRAIN,
    VALIDATION,
    find_shards,
    is_shard,
    is_tfds,
    missing_shard,
    missing_shards,
)
from hvdtrain.datasets.shards.records import Fetch
from hvdtrain.errors import InputError
from hvdtrain.locations import cache_dir
from hvdtrain.strategy.table import UNLABELLED
from hvdtrain.terminal import say

UNFINISHED_NAME = ".preparing"
SCAN_VERSION = 2  # the version of the data that indexing collects; a cached index of another version is rebuilt


class ShardFolder:
    """A folder of TFRecord shards.

    Creating this object is quick. If another tool wrote the shards, the first `index()` reads them in full.
    """

    fetch: Fetch | None = None  # downloads a shard that is not yet in `local`

    def __init__(self, path: Path) -> None:
        is_unfinished = os.path.exists(path.absolute().parent / UNFINISHED_NAME)  # noqa: PTH110  (a Path may raise)
        if is_unfinished and not os.path.exists(path / INDEX_NAME):  # noqa: PTH110
            raise unfinished(path)
        require_existing(path)
        self.path = self.local = path
        self._recognise(names_in(path))

    def _recognise(self, names: Sequence[str]) -> None:
        path = self.local
        self._metadata = {name: self.file(name) for name in tfds.METADATA_FILES if name in names}
        self.own_index = load_index(path) if INDEX_NAME in names and _is_our_index(path / INDEX_NAME) else None
        if self.own_index:
            self.shards = {name: [s.name for s in split.shards] for name, split in self.own_index.splits.items()}
        else:
            self.shards = find_shards(name for name in names if is_shard(name) and not (path / name).is_dir())
        self._is_tfds = any(is_tfds(group[0]) for group in self.shards.values())

    @property
    def layout(self) -> str:
        return "prepared" if self.own_index else "tfds" if self._is_tfds else "inception"

    def files(self) -> list[str]:
        """Returns the names of all files that a copy of this folder needs."""
        shards = [name for group in self.shards.values() for name in group]
        return [*shards, *self._metadata, *(index_files(self.shards) if self.own_index else [])]

    def require_shards(self, split: str | None = None) -> None:
        if not self.shards:
            raise InputError(
                f"{self.path}: has no shards such as {split or TRAIN}-00000-of-01024. It holds "
                f"{some_of(names_in(self.path))}. Check --data_dir and the table's data_dir, or run "
                "`hvdtrain prepare` on the images."
            )
        if split and split not in self.shards:
            fix = {
                VALIDATION: "`hvdtrain prepare --val_fraction 0.05` cuts one",
                UNLABELLED: "`hvdtrain prepare --unlabelled PATH` adds one. Or give the phases `prefix: train`",
            }.get(split, "Check the table's prefix")
            raise InputError(f"{self.path}: has no {split!r} split, only {some_of(self.shards)}. {fix}.")

    def absent_shards(self, split: str) -> list[InputError]:
        if self.own_index:
            return [missing_shard(self.path / name) for name in self.shards[split] if self.size_of(name) is None]
        return missing_shards(self.path, self.shards[split])

    def index(self, on_progress: OnProgress | None = None) -> Index:
        """Returns the index. Raises the first error that can be detected without reading the images."""
        for split in self.shards:
            for error in self.absent_shards(split):
                raise error
        index = self.own_index or self._cached_index(on_progress)
        for indexed in index.splits.values():
            for shard in indexed.shards:
                expected = self.expected_counts.get(shard.name)
                if self.size_of(shard.name) != shard.size:
                    check_count(file := self.file(shard.name), sum(1 for _ in read_examples(file)), expected)
                    raise replaced_record(file, 0)
                if expected not in (None, shard.records):
                    check_count(self.file(shard.name), shard.records, expected)
        return index

    def classes(self, index: Index, label_base: int | None) -> Classes:
        if index.class_names is None:
            stated = tfds.stated_classes(self._metadata) if self._is_tfds else None
            synsets = {name: split.synsets for name, split in index.splits.items()}
            return settle_classes(self.path, synsets, label_base, stated)
        if label_base == 0:
            raise InputError(f"{self.path}: was written by `prepare`, with labels from 1. Leave out --label_base.")
        return Classes(tuple(index.class_names), 1, "its index says so")

    def file(self, name: str) -> DiskFile:
        return DiskFile(str(self.local / name))

    def size_of(self, name: str) -> int | None:
        return self.file(name).size if (self.path / name).exists() else None

    @functools.cached_property
    def expected_counts(self) -> dict[str, int]:
        if self.own_index:
            return {shard.name: shard.records for split in self.own_index.splits.values() for shard in split.shards}
        return tfds.stated_counts(self._metadata, self.files())

    def _cached_index(self, on_progress: OnProgress | None) -> Index:
        cache = cache_dir() / "indexes" / hashlib.sha256(repr(list(self._identity())).encode()).hexdigest()[:32]
        if index := _usable_index(cache):
            return index
        with locked_folder(cache, "Set HVDTRAIN_CACHE to a folder that can hold the index.", on_progress):
            if index := _usable_index(cache):
                return index
            say(f"Indexing {self.path}, once. This reads every shard.")
            Readers.of((self.local / name for name in self.files()), cache).restrict(cache)
            save_index(cache, self._scan(on_progress))
            return load_index(cache)

    def _scan(self, on_progress: OnProgress | None) -> Index:
        scans = {
            split: [self._scan_foreign(name, on_progress) for name in names] for split, names in self.shards.items()
        }
        white = max((scan.white for group in scans.values() for scan in group), default=0)
        return Index({split: join_scans(group) for split, group in scans.items()}, None, white=white or None)

    def _scan_foreign(self, name: str, on_progress: OnProgress | None) -> ShardScan:
        if (scan := scan_shard(name, self.file(name), on_progress)).is_multi_label:
            raise lost_class_names(self.path)
        return scan

    def _identity(self) -> Iterator[object]:
        yield SCAN_VERSION, str(self.path.resolve())
        for name in self.files():
            with reading(self.path / name):
                status = (self.path / name).stat()
            yield name, status.st_size, status.st_mtime_ns


def unfinished(path: Path) -> InputError:
    return InputError(f"{path}: is not fully prepared. Run the same `hvdtrain prepare` again to finish it.")


def _usable_index(cache: Path) -> Index | None:
    try:
        return load_index(cache)
    except InputError:
        return None


def _is_our_index(path: Path) -> bool:
    """Returns whether hvdtrain wrote this index.json. Other tools use the same file name."""
    return stated_class_names(DiskFile(str(path))) is not None or any(path.parent.glob("index-*.bin"))


def names_in(folder: Path) -> list[str]:
    """Returns the relative names of the entries in the folder and in its train/ and validation/ subfolders."""
    with reading(folder):
        entries = list(folder.iterdir())
        for entry in list(entries):
            if any(entry.name.lower() in words for words in SPLIT_SPELLINGS.values()) and entry.is_dir():
                entries += entry.iterdir()
    return [entry.relative_to(folder).as_posix() for entry in entries]
