"""Checks whether the data set in DEST was made from the source in its current state.

The manifest has three digests for this purpose. `signature` covers the settings and the list of files, `stamp` covers
the times at which the files were changed, and `contents` covers their bytes. The files are read again only if the stamp
differs, which also happens after the source has been copied.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from hvdtrain.datasets.files import File
from hvdtrain.datasets.modes import statuses_of
from hvdtrain.datasets.prepare import destination, stored, uploading
from hvdtrain.datasets.prepare.drawing import random_key
from hvdtrain.datasets.prepare.spool import make_jpegs, make_records
from hvdtrain.datasets.shards import tfrecord
from hvdtrain.datasets.shards.fetching import open_folder
from hvdtrain.datasets.shards.manifest import MANIFEST_NAME, Manifest, load_manifest
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.copies import read_digests
from hvdtrain.datasets.sources.source import Sample, Source
from hvdtrain.errors import InputError
from hvdtrain.stores.path import StorePath
from hvdtrain.strategy.table import UNLABELLED
from hvdtrain.terminal import Progress


def signature_of(
    source: Source, sizes: Sequence[int], seed: int, val_fraction: float, white: int | None, first_images: list[bytes]
) -> str:
    digest = hashlib.sha256(ascii((list(sizes), seed, list(source.class_names))).encode())
    if source.label_sets is not None:
        digest.update(ascii(source.label_sets).encode())
    if val_fraction or white:
        digest.update(ascii((float(val_fraction), white)).encode())
    for split, samples in source.splits.items():
        for sample in samples:
            try:
                size = sample.file.size
            except InputError:
                size = None
            digest.update(ascii((split, sample.name, sample.label, size)).encode())
    for content in first_images:
        digest.update(content)
    return digest.hexdigest()


def files_on_disk(source: Source) -> list[str]:
    """Returns the paths of the image files, or of the archives that hold them."""
    return list(dict.fromkeys(_on_disk(sample.file) for samples in source.splits.values() for sample in samples))


def stamp_of(files: Iterable[str]) -> str:
    """Returns a digest of the files' modification and status change times.

    The status change time reveals an edit even if a tool has restored the modification time.
    """
    digest = hashlib.sha256()
    for _, status in statuses_of(files):
        digest.update(b"%d %d " % (status.st_mtime_ns, status.st_ctime_ns))
    return digest.hexdigest()


def contents_of(samples: Iterable[Sample], digests: Iterable[int]) -> str:
    """Returns a digest of the images' names and contents. It is a sum, so their order in an archive is irrelevant."""
    return f"{sum(random_key(sample.name, digest) for sample, digest in zip(samples, digests, strict=True)):x}"


def finished_set(dest: Path, source: Source, planned: Manifest) -> Manifest | None:
    """Returns the manifest of the set in DEST if the set is complete and matches `planned`, or else None.

    Raises OtherSet if the source images have been edited since the set was made.
    """
    manifest = load_manifest(dest)
    if not manifest or not (manifest.signature == planned.signature or _is_former_cut(dest, manifest, source, planned)):
        return None
    whole_set = uploading.uploaded_set if isinstance(dest, StorePath) else destination.finished_set
    if not whole_set(dest, manifest.signature):
        return None
    samples = [sample for group in source.splits.values() for sample in group]
    if manifest.stamp == planned.stamp:
        is_fresh = True
    elif manifest.contents:
        digests = read_digests(samples)
        is_fresh = manifest.contents == contents_of(samples, (digests.get(sample.file, 0) for sample in samples))
    else:
        is_fresh = _holds_the_changed_images(dest, manifest, source, samples)
    if not is_fresh:
        raise destination.OtherSet(f"{dest}: holds a set whose source images have been edited since.")
    return manifest


def _is_former_cut(dest: Path, manifest: Manifest, source: Source, planned: Manifest) -> bool:
    """Returns whether DEST holds the planned validation cut under a manifest of version 2 or lower.

    In those versions the signature covers the result of the cut, so such a set is recognised by its records instead.
    """
    if manifest.val_fraction is not None or not planned.val_fraction or planned.white or UNLABELLED in source.splits:
        return False
    if (manifest.sizes, manifest.seed, manifest.class_names) != (planned.sizes, planned.seed, planned.class_names):
        return False
    samples = source.splits[TRAIN]
    share = planned.val_fraction * len(samples)
    if abs(manifest.splits.get(VALIDATION, -len(samples)) - share) > len(source.class_names) + 0.25 * share:
        return False
    listed = Counter(
        (sample.name.encode(errors="backslashreplace").decode(), *(label + 1 for label in source.classes_of(sample)))
        for sample in samples
    )
    held = Counter(
        (example.name, *((example.label,) if example.labels is None else example.labels))
        for _, example in stored.examples_of(dest)
    )
    return held <= listed and listed.total() - held.total() == len(manifest.skipped)


def _holds_the_changed_images(dest: Path, manifest: Manifest, source: Source, samples: list[Sample]) -> bool:
    """Returns whether the set in DEST matches the source files that have changed since it was prepared.

    A manifest of version 2 or lower has no digest of the contents. The changed files are therefore converted again, and
    their checksums are looked up in the index.
    """
    prepared = (dest / MANIFEST_NAME).stat().st_mtime
    changed = {
        path for path in files_on_disk(source) if any(status.st_ctime > prepared for _, status in statuses_of([path]))
    }
    due = [sample for sample in samples if _on_disk(sample.file) in changed]
    splits = open_folder(dest / str(manifest.sizes[-1])).index().splits.values()
    held = set(np.concatenate([split.rows["checksum"] for split in splits]).tolist())
    unreadable = 0
    with Progress("Checking changed files", len(due)) as progress:
        for sample in due:
            progress.advance()
            try:
                jpegs = make_jpegs(sample, sample.file.read(), manifest.sizes[-1:])
            except InputError:
                unreadable += 1
                continue
            (record,) = make_records(sample, jpegs, (source.label_sets or source.class_names)[sample.label])
            if tfrecord.unframe(record, sample.file, 0)[1] not in held:
                return False
    return unreadable <= len(manifest.skipped)


def _on_disk(file: File) -> str:
    while container := file.container:
        file = container
    return str(file)
