"""Gathers what `inspect` reports about a source, a folder of shards, or a folder of such folders."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdtrain.datasets.census import Census
from hvdtrain.datasets.files import File
from hvdtrain.datasets.images import UnreadableImage, decode
from hvdtrain.datasets.shards.fetching import open_folder
from hvdtrain.datasets.shards.folder import ShardFolder
from hvdtrain.datasets.shards.index import check_count, read_examples, replaced_record, unreadable_record
from hvdtrain.datasets.shards.manifest import load_manifest
from hvdtrain.datasets.sources.copies import copies_across_splits, digest_of, read_digests
from hvdtrain.datasets.sources.source import Source
from hvdtrain.errors import InputError
from hvdtrain.stores.path import StorePath
from hvdtrain.terminal import Progress

_CHECKED_SIDE = 8  # decoding a JPEG at an eighth of its size still reads every byte
_MOST_IMAGES_READ_UNASKED = 5000


def find_shard_folders(path: Path) -> list[ShardFolder]:
    """Returns the shard folders at `path`: the folder itself, or its size folders, largest first.

    Returns an empty list for a source of another layout.
    """
    if not (isinstance(path, StorePath) or os.path.isdir(path)):  # noqa: PTH112  (Path raises if access is denied)
        return []
    if manifest := load_manifest(path):
        folders = [open_folder(path / str(size)) for size in reversed(manifest.sizes)]
        for folder in folders:
            folder.require_shards()
        return folders
    if (folder := open_folder(path)).shards:
        return [folder]
    sizes = sorted((entry for entry in path.iterdir() if entry.name.isdecimal() and entry.is_dir()), key=_number)
    # Class folders may also have numbers as names. Checking the first folder avoids listing all of them.
    if not sizes or not open_folder(sizes[0]).shards:
        return []
    return [folder for folder in map(open_folder, reversed(sizes)) if folder.shards]


def census_of_shards(folders: list[ShardFolder], label_base: int | None) -> Census:
    censuses = [_census(folder, label_base) for folder in folders]
    first = censuses[0]
    for folder, census in zip(folders, censuses, strict=True):
        if census.class_names != first.class_names or census.counts != first.counts:
            first.notes.append(f"{folder.path} differs from {folders[0].path} in its classes or counts.")
    manifest = load_manifest(folders[0].path.absolute().parent) if folders[0].own_index else None
    return replace(first, left_out=manifest.left_out if manifest else [])


def list_records(folder: ShardFolder, split: str, label_base: int | None) -> list[tuple[str, int]]:
    folder.require_shards(split)
    base = folder.classes(folder.index(), label_base).base
    return [
        (example.name or f"{name}/{offset}", example.label - base)
        for name in folder.shards[split]
        for offset, _, _, example in read_examples(folder.file(name))
    ]


def verify_shards(folders: list[ShardFolder]) -> list[str]:
    """Reads every record and decodes every image. Returns each shard's first error, as training would report it."""
    faults: list[InputError] = []
    with Progress("Verifying shards", sum(len(names) for f in folders for names in f.shards.values())) as progress:
        for folder in folders:
            for split in folder.shards:
                faults += folder.absent_shards(split)
                for name, checksums in _indexed_checksums(folder, split):
                    try:
                        if folder.size_of(name) is not None:
                            _verify_shard(folder, name, checksums)
                    except InputError as error:
                        faults.append(error)
                    progress.advance()
    return list(map(str, faults))


def census_of_source(source: Source, digests: dict[File, int] | None) -> Census:
    """Returns the census of a source, with notes on images that occur in more than one split.

    Without the digests from `verify_source`, only a small source is searched for such duplicates.
    """
    samples = [sample for group in source.splits.values() for sample in group]
    if digests is None and len(source.splits) > 1 and len(samples) <= _MOST_IMAGES_READ_UNASKED:
        digests = read_digests(samples)
    return Census.of_source(replace(source, notes=source.notes + copies_across_splits(source.splits, digests or {})))


def verify_source(source: Source) -> tuple[list[str], dict[File, int]]:
    """Decodes every image. Returns the error messages, and a digest of each file that could be read."""
    samples = sorted((s for group in source.splits.values() for s in group), key=lambda sample: sample.file.position)
    faults = []
    digests = {}
    with Progress("Verifying images", len(samples)) as progress:
        for sample in samples:
            try:
                content = sample.file.read()
                digests[sample.file] = digest_of(content)
                decode(content, _CHECKED_SIDE)
            except UnreadableImage as error:
                faults.append(f"{sample.file}: {error}.")
            except InputError as error:
                faults.append(str(error))
            progress.advance()
    return faults, digests


def _census(folder: ShardFolder, label_base: int | None) -> Census:
    index = folder.index()
    classes = folder.classes(index, label_base)
    labels = {name: split.rows["label"] - classes.base for name, split in index.splits.items()}
    reason = f"TFRecord shards that train in place; labels start at {classes.base}, as {classes.reason}"
    return Census.of_labels(folder.layout, reason, classes.names, labels, [], index.label_sets)


def _indexed_checksums(folder: ShardFolder, split: str) -> Iterator[tuple[str, np.ndarray | None]]:
    if not folder.own_index:
        yield from ((name, None) for name in folder.shards[split])
        return
    indexed = folder.own_index.splits[split]
    ends = np.cumsum([shard.records for shard in indexed.shards])
    yield from zip(folder.shards[split], np.split(indexed.rows["checksum"], ends[:-1]), strict=True)


def _verify_shard(folder: ShardFolder, name: str, checksums: np.ndarray | None) -> None:
    file = folder.file(name)
    found = []
    for offset, _, checksum, example in read_examples(file):
        found.append((offset, checksum))
        try:
            decode(example.image, _CHECKED_SIDE)
        except UnreadableImage as error:
            raise unreadable_record(file, offset, error) from error
    check_count(file, len(found), folder.expected_counts.get(name))
    if checksums is not None:
        for (offset, checksum), indexed in zip(found, checksums, strict=True):
            if checksum != indexed:
                raise replaced_record(file, offset)


def _number(folder: Path) -> int:
    return int(folder.name)
