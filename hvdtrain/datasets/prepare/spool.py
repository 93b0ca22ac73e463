"""The two kinds of task in `prepare`: converting a chunk of images, and writing a shard.

Chunk tasks read the source in its own order and write finished records to the spool, a temporary folder. Shard tasks
then collect those records in shuffled order. A task whose output file exists is not run again, which is all that is
needed to resume after a kill.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.atomic import atomic_file, write_atomically
from hvdtrain.datasets.files import DiskFile
from hvdtrain.datasets.images import UnreadableImage
from hvdtrain.datasets.locks import writing
from hvdtrain.datasets.prepare.likeness import THUMBNAIL_SIDE, luma, thumbnail_of
from hvdtrain.datasets.prepare.resizing import Jpeg, resize_to_all
from hvdtrain.datasets.shards import tfrecord
from hvdtrain.datasets.shards.examples import LABEL_SET, LABELS, parse_example, serialize_example
from hvdtrain.datasets.shards.index import ShardScan, scan_shard
from hvdtrain.datasets.sources.copies import digest_of
from hvdtrain.datasets.sources.source import Sample
from hvdtrain.errors import InputError

WRITE_FIX = "The folder needs room and write permission, and under mpirun all ranks must share it."
ClassOfImage = str | Sequence[int]  # the class name or, in multi-label data, the numbers of all the image's classes


@dataclass(frozen=True)
class Chunk:
    spool: Path
    number: int
    samples: Sequence[Sample]
    classes: Sequence[ClassOfImage]  # one entry for each sample
    sizes: Sequence[int]
    white: int | None  # the white level for images of more than 8 bits; with None, each uses the lowest that fits it


class Converted(NamedTuple):
    extents: np.ndarray  # [sample, size, (chunk, offset, length)]; the length is 0 for a skipped image
    skipped: list[str]  # an error message for each skipped image
    digests: np.ndarray  # the digest of each image's file, or 0 if it cannot be read
    file_sizes: np.ndarray
    thumbnails: np.ndarray
    whites: list[int]  # the white levels that were used for images of more than 8 bits

    @classmethod
    def joined(cls, parts: Sequence["Converted"]) -> "Converted":
        return cls(
            np.concatenate([part.extents for part in parts]),
            [message for part in parts for message in part.skipped],
            np.concatenate([part.digests for part in parts]),
            np.concatenate([part.file_sizes for part in parts]),
            np.concatenate([part.thumbnails for part in parts]),
            sorted({white for part in parts for white in part.whites}),
        )


@dataclass(frozen=True)
class ShardTask:
    spool: Path
    path: Path
    extents: np.ndarray  # [record, (chunk, offset, length)]


def make_jpegs(sample: Sample, content: bytes, sizes: Sequence[int], white: int | None = None) -> list[Jpeg]:
    try:
        return resize_to_all(content, sizes, white)
    except UnreadableImage as error:
        raise InputError(f"{sample.file}: {error}.") from error


def make_records(sample: Sample, jpegs: Sequence[Jpeg], own: ClassOfImage) -> list[bytes]:
    """Returns a framed TFRecord record for each size of the image."""
    labels: dict[str, str | int | list[int]]
    if isinstance(own, str):
        labels = {"image/class/label": sample.label + 1, "image/class/synset": own}
    else:
        labels = {LABEL_SET: sample.label + 1, LABELS: [label + 1 for label in own]}
    examples: Iterable[dict[str, bytes | str | int | list[int]]] = (
        {
            "image/encoded": jpeg.content,
            "image/format": "JPEG",
            "image/height": jpeg.height,
            "image/width": jpeg.width,
            "image/channels": min(jpeg.pixels.shape[2], 3),
            **labels,
            "image/filename": sample.name,
        }
        for jpeg in jpegs
    )
    return [tfrecord.frame(serialize_example(example)) for example in examples]


def convert_chunk(chunk: Chunk) -> Converted:
    records = _chunk_path(chunk.spool, chunk.number)
    path = records.with_suffix(".json")
    with writing(chunk.spool, WRITE_FIX):
        summary = json.loads(path.read_bytes()) if path.exists() else None
        if not summary or (chunk.white and set(summary["whites"]) - {chunk.white}):
            summary = _write_records(chunk, records)
            write_atomically(path, json.dumps(summary))
    lengths = np.array(summary["lengths"], np.int64)
    offsets = lengths.cumsum().reshape(lengths.shape) - lengths
    return Converted(
        np.stack([np.full_like(lengths, chunk.number), offsets, lengths], axis=-1),
        summary["skipped"],
        np.array(summary["digests"], np.uint64),
        np.array(summary["file_sizes"], np.int64),
        np.frombuffer(bytes.fromhex(summary["thumbnails"]), np.uint8).reshape(len(lengths), -1),
        summary["whites"],
    )


def read_jpeg(spool: Path, extent: np.ndarray) -> bytes:
    number, offset, length = extent.tolist()
    with (path := _chunk_path(spool, number)).open("rb", buffering=0) as records:
        records.seek(offset)
        return parse_example(tfrecord.unframe(records.read(length), path, offset)[0]).image


def forget_chunks(spool: Path, numbers: Iterable[int]) -> None:
    for number in numbers:
        _chunk_path(spool, number).with_suffix(".json").unlink()


def write_shard(task: ShardTask) -> ShardScan:
    if not task.path.exists():
        chunks = {number: _chunk_path(task.spool, number) for number in set(task.extents[:, 0].tolist())}
        with writing(task.path.parent, WRITE_FIX), atomic_file(task.path) as shard:
            for number, offset, length in task.extents.tolist():
                with chunks[number].open("rb", buffering=0) as records:
                    records.seek(offset)
                    shard.write(records.read(length))
    return scan_shard(task.path.name, DiskFile(str(task.path)))


def _write_records(chunk: Chunk, path: Path) -> dict[str, Any]:
    """Converts the chunk's images, writes their records to `path`, and returns the chunk's summary."""
    summary: dict[str, Any] = {"lengths": [], "skipped": [], "digests": [], "file_sizes": []}
    thumbnails = np.zeros((len(chunk.samples), THUMBNAIL_SIDE, THUMBNAIL_SIDE, 4), np.uint8)
    whites = set()
    with atomic_file(path) as file:
        for number, (sample, own) in enumerate(zip(chunk.samples, chunk.classes, strict=True)):
            content = None
            try:
                content = sample.file.read()
                jpegs = make_jpegs(sample, content, chunk.sizes, chunk.white)
                records = make_records(sample, jpegs, own)
                thumbnails[number] = thumbnail_of(jpegs)
                whites.add(jpegs[0].white)
            except InputError as error:
                records = [b""] * len(chunk.sizes)
                summary["skipped"].append(str(error))
            file.writelines(records)
            summary["lengths"].append([len(record) for record in records])
            summary["digests"].append(0 if content is None else digest_of(content))
            summary["file_sizes"].append(len(content or b""))
    grey = luma(thumbnails).round().astype(np.uint8)
    return summary | {"thumbnails": grey.tobytes().hex(), "whites": sorted(filter(None, whites))}


def _chunk_path(spool: Path, number: int) -> Path:
    return spool / f"{number}.records"
