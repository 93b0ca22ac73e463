"""Manages the folder that `prepare` writes: checks what is already there, and decides what may be replaced.

A new data set is built in the spool, a temporary folder inside DEST. It replaces an earlier set only once it is
complete.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from hvdtrain.atomic import PARTIAL_SUFFIX, sync_folder
from hvdtrain.datasets.modes import Readers
from hvdtrain.datasets.paths import require_free_space
from hvdtrain.datasets.shards.folder import UNFINISHED_NAME, ShardFolder
from hvdtrain.datasets.shards.index import index_files
from hvdtrain.datasets.shards.manifest import MANIFEST_NAME, Manifest, load_manifest, save_manifest
from hvdtrain.datasets.shards.names import SPLIT_SPELLINGS
from hvdtrain.errors import InputError
from hvdtrain.strategy.table import UNLABELLED

_SHARDS = ("train-?????-of-?????", "validation-?????-of-?????", "unlabelled-?????-of-?????")
_INDEX_FILES = index_files([*SPLIT_SPELLINGS, UNLABELLED])
FILES = (*_SHARDS, *_INDEX_FILES)  # glob patterns for the files of a size folder
_OVERWRITING_MARK = "overwriting"


class OtherSet(InputError):
    """DEST holds a different data set from the one requested.

    A command that has other flags than `prepare` builds its own message from `cause`.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Choose another DEST, or replace the set with --overwrite.")
        self.cause = cause


def new_set_folder(dest: Path) -> Path:
    return dest / UNFINISHED_NAME / "set"


def finished_set(dest: Path, signature: str) -> Manifest | None:
    manifest = load_manifest(dest)
    interrupted = load_manifest(dest / UNFINISHED_NAME)
    if not manifest or manifest.signature != signature:
        return None
    try:
        folders = [ShardFolder(dest / str(size)) for size in manifest.sizes]
        if not all(folder.own_index and folder.index() for folder in folders):
            return None
    except InputError:
        return None
    if not interrupted:  # remove a spool left by a killed run; a spool with a manifest is another command's work
        shutil.rmtree(dest / UNFINISHED_NAME, ignore_errors=True)
    return manifest


def check(dest: Path, planned: Manifest, overwrite: bool, expected_bytes: int) -> None:
    """Raises an error, before anything is changed, if DEST lacks space or holds files that may not be replaced.

    Files that `prepare` did not write are never touched.
    """
    spool = dest / UNFINISHED_NAME
    finished = load_manifest(dest)
    interrupted = load_manifest(spool)
    ours = {size for manifest in (finished, interrupted) if manifest for size in manifest.sizes}
    refuse_to_replace(dest, finished, planned, overwrite, ours)
    if interrupted != planned or not built_set(dest):
        written = sum(path.stat().st_size for path in spool.rglob("*"))
        require_free_space(
            dest, 2 * expected_bytes - written, "preparing (twice the result, until the shards are written)"
        )


def refuse_to_replace(
    dest: Path, finished: Manifest | None, planned: Manifest, overwrite: bool, own_sizes: set[int]
) -> None:
    if finished and finished.signature != planned.signature and not overwrite:
        sizes = ",".join(map(str, finished.sizes))
        raise OtherSet(f"{dest}: holds a set made from other images or with other settings (sizes {sizes}).")
    in_the_way = [path for size in set(planned.sizes) - own_sizes for path in (dest / str(size)).glob("*")]
    in_the_way += [dest / str(size) for size in planned.sizes if (dest / str(size)).is_file()]
    if not finished and (dest / MANIFEST_NAME).exists():
        in_the_way.append(dest / MANIFEST_NAME)
    if in_the_way:
        raise InputError(f"{min(in_the_way)}: was not written by `hvdtrain prepare`. Choose another folder.")


def begin(dest: Path, planned: Manifest, overwrite: bool, readers: Readers) -> Path:
    """Sets up the spool and returns its path. If the same command was interrupted, its work in the spool is kept."""
    spool = dest / UNFINISHED_NAME
    interrupted = load_manifest(spool)
    # The first run with --overwrite starts afresh, because the source may have edits that its file times do not show.
    if interrupted != planned or (overwrite and not (spool / _OVERWRITING_MARK).exists()):
        if interrupted and not load_manifest(dest):
            _remove_sizes(dest, interrupted.sizes)
        _remove_spool(spool)
    spool.mkdir(exist_ok=True)
    readers.restrict(spool)
    if overwrite:
        (spool / _OVERWRITING_MARK).touch()
    save_manifest(spool, planned)
    for size in planned.sizes:
        _remove(new_set_folder(dest) / str(size))
        (new_set_folder(dest) / str(size)).mkdir(parents=True, exist_ok=True)
    return spool


def built_set(dest: Path) -> Manifest | None:
    """Returns the new set's manifest if the set is complete and only needs to be moved into place."""
    return load_manifest(new_set_folder(dest))


def seal(dest: Path, manifest: Manifest) -> Manifest:
    built = new_set_folder(dest)
    for size in manifest.sizes:
        sync_folder(built / str(size))
    save_manifest(built, manifest)
    sync_folder(built)
    return manifest


def discard_shards(dest: Path) -> None:
    shutil.rmtree(new_set_folder(dest))


def move_into_place(dest: Path, manifest: Manifest, readers: Readers) -> None:
    """Moves the new set from the spool into DEST, replacing any earlier set.

    This can be repeated after a kill at any point, because the old manifest is the last file to be deleted and the new
    manifest is the last file to arrive.
    """
    built = new_set_folder(dest)
    for path in (built / MANIFEST_NAME, *built.glob("*/*")):
        readers.restrict(path)
    if earlier := load_manifest(dest):
        _remove_sizes(dest, earlier.sizes)
        (dest / MANIFEST_NAME).unlink()
        sync_folder(dest)
    for size in map(str, manifest.sizes):
        (dest / size).mkdir(exist_ok=True)
        for pattern in FILES:
            for path in (built / size).glob(pattern):
                shutil.move(path, dest / size / path.name)  # a size folder may be a link to another disk
        sync_folder(dest / size)
    (built / MANIFEST_NAME).replace(dest / MANIFEST_NAME)
    sync_folder(dest)
    _remove_spool(dest / UNFINISHED_NAME)


def _remove_spool(spool: Path) -> None:
    (spool / MANIFEST_NAME).unlink(missing_ok=True)  # deleted first, so that no run resumes from a half-deleted spool
    shutil.rmtree(spool, ignore_errors=True)


def _remove_sizes(dest: Path, sizes: Iterable[int]) -> None:
    for size in sizes:
        _remove(dest / str(size), *reversed(_INDEX_FILES), *_SHARDS)


def _remove(folder: Path, *patterns: str) -> None:
    """Deletes the files that match `patterns`, any half-written files, and then the folder if it is empty."""
    for pattern in (*patterns, f".*{PARTIAL_SUFFIX}"):
        for path in folder.glob(pattern):
            path.unlink()
    if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()
