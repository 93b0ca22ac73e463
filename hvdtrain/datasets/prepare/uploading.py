"""Prepares a data set whose DEST is in an object store.

The set is built on a local disk and then uploaded. Its indexes and its manifest are uploaded last.
"""

import fnmatch
import json
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.atomic import write_atomically
from hvdtrain.datasets.locks import locked_folder
from hvdtrain.datasets.prepare import destination
from hvdtrain.datasets.shards.fetching import open_folder
from hvdtrain.datasets.shards.folder import UNFINISHED_NAME
from hvdtrain.datasets.shards.index import INDEX_NAME
from hvdtrain.datasets.shards.manifest import MANIFEST_NAME, Manifest, load_manifest
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.locations import cache_dir
from hvdtrain.stores.client import Unreachable
from hvdtrain.stores.lease import Lease
from hvdtrain.stores.path import Guard, StorePath
from hvdtrain.stores.transfers import in_parallel
from hvdtrain.terminal import Progress

_MARK_VERSION = 1
_BUILD_NAME = ".build"


def uploaded_set(dest: Path, signature: str) -> Manifest | None:
    manifest = load_manifest(dest)
    if not manifest or manifest.signature != signature or (dest / UNFINISHED_NAME).is_file():
        return None
    try:
        folders = [open_folder(dest / str(size)) for size in manifest.sizes]
        return manifest if all(folder.own_index and folder.index() for folder in folders) else None
    except InputError:
        return None


def build_and_upload(
    dest: StorePath, planned: Manifest, overwrite: bool, build: Callable[[Path], Manifest], if_busy: Callable[[], None]
) -> Manifest:
    """Calls `build` to prepare the set in a local folder, uploads the set to `dest`, and returns its manifest."""
    workshop = cache_dir() / "preparing" / dest.local_name()
    with locked_folder(workshop, "Set HVDTRAIN_CACHE to a folder that can hold the set.", if_busy):
        _own_sizes(dest, planned, overwrite)  # check first, so that a refusal leaves no lease in others' folders
        lease = Lease(dest, workshop)
        built = workshop / "set"
        try:
            sizes = _own_sizes(dest, planned, overwrite)
            manifest = _built_before(built, planned, overwrite) or build(built)
            _upload(built, dest, sizes, lease.confirm)
        except Unreachable:
            lease.abandon()  # releasing the lease would wait just as long for the store again
            raise
        finally:
            with suppress(HvdtrainError):
                lease.release()
            lease.abandon()
        shutil.rmtree(built)
    return manifest


def _built_before(built: Path, planned: Manifest, overwrite: bool) -> Manifest | None:
    """Returns the manifest of a matching local set whose upload was interrupted. Deletes any other complete set."""
    manifest = None if overwrite else destination.finished_set(built, planned.signature)
    if manifest and manifest.stamp == planned.stamp:
        return manifest
    (built / _BUILD_NAME).unlink(missing_ok=True)
    if load_manifest(built):
        shutil.rmtree(built)
    return None


def _own_sizes(dest: StorePath, planned: Manifest, overwrite: bool) -> set[int]:
    """Returns the sizes whose folders `prepare` has written or will write.

    Raises an error, before anything is changed, if DEST holds files that may not be replaced.
    """
    finished = load_manifest(dest)
    ours = {*(finished.sizes if finished else []), *_read_mark(dest).get("sizes", [])}
    destination.refuse_to_replace(dest, finished, planned, overwrite, ours)
    return ours | {*planned.sizes}


def _upload(built: Path, dest: StorePath, sizes: set[int], guard: Guard) -> None:
    """Uploads the built set to `dest`, replacing any earlier set.

    A marker object in `dest` names the build that is being uploaded, so that an interrupted upload is resumed only for
    that same build.
    """
    if not (build_file := built / _BUILD_NAME).exists():
        write_atomically(build_file, secrets.token_hex(8))
    build = build_file.read_text()
    if _read_mark(dest).get("build") != build:
        _write_mark(dest, sizes, None, guard)
        (dest / MANIFEST_NAME).delete(guard)
        old = _objects_of_sets(dest, sizes)
        for names in _indexes_apart(old)[::-1]:
            in_parallel(lambda name: (dest / name).delete(guard), names)
        _write_mark(dest, sizes, build, guard)

    files = {path.relative_to(built).as_posix() for size in sizes for path in (built / str(size)).glob("*")}
    due = files - _objects_of_sets(dest, sizes)
    with Progress("Uploading", len(files), len(files) - len(due)) as progress:

        def upload(name: str) -> None:
            (dest / name).upload(built / name, guard)
            progress.advance()

        for names in _indexes_apart(due):
            in_parallel(upload, names)
    (dest / MANIFEST_NAME).upload(built / MANIFEST_NAME, guard)
    (dest / UNFINISHED_NAME).delete(guard)


def _objects_of_sets(dest: StorePath, sizes: set[int]) -> set[str]:
    listed = ((size, name) for size in sizes for name in (dest / str(size)).objects(recursive=False))
    return {f"{size}/{name}" for size, name in listed if any(fnmatch.fnmatchcase(name, it) for it in destination.FILES)}


def _indexes_apart(names: set[str]) -> tuple[list[str], list[str]]:
    indexes = {name for name in names if Path(name).name == INDEX_NAME}
    return sorted(names - indexes), sorted(indexes)


def _read_mark(dest: StorePath) -> dict[str, Any]:
    try:
        mark = json.loads((dest / UNFINISHED_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if mark["version"] > _MARK_VERSION:
        raise InputError(f"{dest}: is being prepared by a newer hvdtrain. Finish it with that one.")
    return mark


def _write_mark(dest: StorePath, sizes: set[int], build: str | None, guard: Guard) -> None:
    guard()
    write_atomically(
        dest / UNFINISHED_NAME, json.dumps({"version": _MARK_VERSION, "sizes": sorted(sizes), "build": build})
    )
