"""Reads or copies shards sequentially before training needs them, because random reads are slow on cold EBS and NFS."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hvdtrain.atomic import atomic_file
from hvdtrain.datasets.files import reading
from hvdtrain.datasets.locks import LOCK_NAME, locked_folder
from hvdtrain.datasets.modes import Readers
from hvdtrain.datasets.paths import require_existing, require_free_space, require_local
from hvdtrain.datasets.shards.folder import ShardFolder, names_in
from hvdtrain.errors import InputError
from hvdtrain.terminal import Progress

_BLOCK_BYTES = 8 << 20


def warm(shards: Iterable[Path], on_progress: Callable[[], None] | None = None) -> None:
    """Reads the shards once to fill the page cache, and to make a volume restored from a snapshot fetch its blocks."""
    for shard in shards:
        for _ in _blocks(shard, on_progress):
            pass


def stage(
    data_dir: Path, folders: Iterable[str], stage_dir: Path, on_progress: Callable[[], None] | None = None
) -> Path:
    """Copies the folders' shards and returns the new data_dir. Files that are already there are kept."""
    require_existing(data_dir)
    require_local(stage_dir)
    # Each source gets its own folder, so that two sets whose shards have the same names never mix.
    staged = stage_dir / f"hvdtrain-{hashlib.sha256(os.fsencode(data_dir.resolve())).hexdigest()[:12]}"
    copies: dict[Path, Path] = {}
    outdated: set[Path] = set()
    with locked_folder(staged, "Choose another --stage_dir.", on_progress):
        for folder in folders:
            if Path(folder).is_absolute() or ".." in Path(folder).parts:
                raise InputError(f"{folder}: is outside --data_dir, so it cannot be staged. Leave out --stage_dir.")
            shards = ShardFolder(data_dir / folder)
            shards.require_shards()
            copies |= {staged / folder / name: shards.path / name for name in shards.files()}
            outdated |= _earlier_copies(staged / folder)
        readers = Readers.of(copies.values(), staged)
        readers.restrict(staged)
        due = {copy: source for copy, source in copies.items() if _stamp(source) != (copy.exists() and _stamp(copy))}
        for path in outdated - (copies.keys() - due.keys()):
            path.unlink()
        require_free_space(staged, sum(_stamp(source)[0] for source in due.values()), f"a copy of {data_dir}")
        with Progress("Staging files", len(due)) as progress:
            for copy, source in due.items():
                _copy(source, copy, readers, on_progress)
                progress.advance()
    return staged


def _earlier_copies(folder: Path) -> set[Path]:
    names = names_in(folder) if folder.is_dir() else []
    return {folder / name for name in names if name != LOCK_NAME and (folder / name).is_file()}


def _copy(source: Path, copy: Path, readers: Readers, on_progress: Callable[[], None] | None) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    _, modified = _stamp(source)
    with atomic_file(copy) as file:
        file.writelines(_blocks(source, on_progress))
    readers.restrict(copy)  # until now, the staged folder's permissions have protected the copy
    os.utime(copy, ns=(modified, modified))


def _stamp(path: Path) -> tuple[int, int]:
    with reading(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


def _blocks(path: Path, on_progress: Callable[[], None] | None) -> Iterator[bytes]:
    with reading(path), path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            yield block
            if on_progress:
                on_progress()
