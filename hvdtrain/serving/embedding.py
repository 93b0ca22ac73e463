"""`hvdtrain embed`: writes a model's features for image files or a prepared set, on any number of ranks."""

import shutil
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hvdtrain.atomic import atomic_file
from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.files import DiskFile, File
from hvdtrain.datasets.images import UnreadableImage
from hvdtrain.datasets.inspection import find_shard_folders
from hvdtrain.datasets.locks import writing
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.datasets.sources.trees import list_images
from hvdtrain.errors import InputError
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.serving.cropping import cropper_for, map_by_shape
from hvdtrain.serving.options import EmbedOptions
from hvdtrain.tasks.features import FeatureExtractor, map_batches
from hvdtrain.terminal import Progress

Read = Callable[[int], tuple[str, bytes]]  # from an image's number to its name and its file's contents


class Embedded(NamedTuple):
    """One batch's result."""

    numbers: list[int]  # of the images that could be read
    names: list[str]
    features: np.ndarray
    errors: list[str]


def embed_images(trained: Pretrained, cluster: Cluster, count: int, read: Read, batch_size: int) -> Iterator[Embedded]:
    """Yields the features of the images in order, cropped as for `predict`. All ranks must call it."""
    extractor = FeatureExtractor(trained, cluster.device, batch_size)
    crop = cropper_for(trained)
    reading = threading.Lock()  # images in one archive share its stream

    def load(start: int) -> tuple[Embedded, list[np.ndarray]]:
        batch = Embedded([], [], np.empty(0), [])
        images = []
        for number in range(start, min(start + batch_size, count)):
            try:
                with reading:
                    name, content = read(number)
                images.append(crop(content))
            except InputError as error:
                batch.errors.append(f"{name}: {error}." if isinstance(error, UnreadableImage) else str(error))
                continue
            batch.numbers.append(number)
            batch.names.append(name)
        return batch, images

    def compute(loaded: tuple[Embedded, list[np.ndarray]]) -> Embedded:
        batch, images = loaded
        return batch._replace(features=map_by_shape(extractor, images, extractor.width))

    with ExitStack() as stack, cluster.pulse.doing("embedding", slow=True):
        progress = stack.enter_context(Progress("Embedding", count)) if cluster.rank == 0 else None
        for batch in map_batches(cluster, range(0, count, batch_size), load, compute):
            if progress:
                progress.advance(len(batch.numbers) + len(batch.errors))
            yield batch


def read_files(files: Sequence[File]) -> Read:
    return lambda number: (str(files[number]), files[number].read())


def embed(options: EmbedOptions, paths: Sequence[Path], cluster: Cluster) -> dict[str, Any]:
    """Writes --out, and returns the counts and an error for each file that could not be read."""
    assert options.out
    count, read = _open(paths, options.prefix)
    names = []
    errors = []
    with ExitStack() as stack:
        if cluster.rank == 0:  # opened first, so that a bad --out costs no work
            stack.enter_context(writing(options.out, "Choose another --out."))
            options.out.parent.mkdir(parents=True, exist_ok=True)
            out = stack.enter_context(atomic_file(options.out))
            spool = stack.enter_context(tempfile.TemporaryFile(dir=options.out.parent))
        trained = cluster.broadcast(options.load() if cluster.rank == 0 else None)
        assert trained
        for batch in embed_images(trained, cluster, count, read, options.batch_size):
            names += batch.names
            errors += batch.errors
            width = batch.features.shape[1]
            if cluster.rank == 0:
                spool.write(batch.features.tobytes())
        if not names:
            raise InputError(f"no image can be read, as in {errors[0]}")
        if cluster.rank == 0:
            with cluster.pulse.doing("writing the embeddings", slow=True):
                _write_npz(out, names, spool, width)
    return {"out": str(options.out), "count": len(names), "width": width, "errors": errors}


def _open(paths: Sequence[Path], prefix: str | None) -> tuple[int, Read]:
    folders = find_shard_folders(paths[0]) if len(paths) == 1 else []
    if not folders:
        if prefix:
            raise InputError("--prefix chooses a split of one prepared set. For image files, leave it out.")
        files = [DiskFile(str(path)) for path in list_images(paths)]
        return len(files), read_files(files)
    splits = [open_split(folders[0].path, ".", name) for name in ([prefix] if prefix else folders[0].shards)]
    starts = np.cumsum([0, *(split.count for split in splits)])

    def read(number: int) -> tuple[str, bytes]:
        which = int(np.searchsorted(starts, number, "right")) - 1
        index = int(number - starts[which])
        return splits[which].source_name(index), splits[which].read(np.array([index]))[0]

    return int(starts[-1]), read


def _write_npz(out: IO[bytes], names: list[str], rows: IO[bytes], width: int) -> None:
    """Writes what `np.savez` would, without holding the rows in memory."""
    with zipfile.ZipFile(out, "w") as archive:
        with archive.open("paths.npy", "w", force_zip64=True) as member:
            np.save(member, np.array(names))
        with archive.open("embeddings.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(names), width)}
            np.lib.format.write_array_header_1_0(member, header)
            rows.seek(0)
            shutil.copyfileobj(rows, member)
