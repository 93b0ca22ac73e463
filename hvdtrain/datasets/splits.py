"""Random access to the images of one split, for training and evaluation."""

import hashlib
import os
import resource
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hvdtrain.datasets import tfrecord
from hvdtrain.datasets.files import reading
from hvdtrain.datasets.images import UnreadableImage, decode_rgb, encode_jpeg
from hvdtrain.datasets.index import SplitIndex, replaced_record, unreadable_record
from hvdtrain.datasets.labels import Classes
from hvdtrain.datasets.paths import require_existing
from hvdtrain.datasets.shard_folder import ShardFolder


class Split:
    """Record i is the same picture in every size folder of a prepared set."""

    def __init__(self, folder: Path, index: SplitIndex, classes: Classes) -> None:
        self.count = len(index.rows)
        self.class_names = classes.names
        # Of the contents, so that it is the same on every host and copy.
        self.fingerprint = hashlib.sha256(f"{index.digest} {classes.base} {len(classes.names)}".encode()).hexdigest()
        self.shards = tuple(folder / shard.name for shard in index.shards)
        self.labels: np.ndarray = index.rows["label"] - np.int32(classes.base)
        # Height and width of the JPEG that `read` returns.
        self.sizes: np.ndarray = np.stack([index.rows["height"], index.rows["width"]], axis=1, dtype=np.int32)
        self._rows = index.rows
        self._shard_ends = np.cumsum([shard.records for shard in index.shards])
        self._descriptors: dict[int, int] = {}
        self._descriptor_ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        weakref.finalize(self, _close_all, self._descriptors).atexit = False

    def read(self, indices: np.ndarray) -> list[bytes]:
        """Upright grey or colour JPEGs, whatever the records hold. Safe to call from many threads."""
        jpegs = []
        for shard, row in zip(self._shard_of(indices).tolist(), self._rows[indices].tolist(), strict=True):
            offset, length, indexed_checksum, image_start, image_length, _, _, _, plain = row
            record = self._read_bytes(shard, offset, length + tfrecord.FRAMING_BYTES)
            payload, checksum = tfrecord.unframe(record, self.shards[shard], offset)
            if checksum != indexed_checksum:
                raise replaced_record(self.shards[shard], offset)
            image = payload[image_start : image_start + image_length]
            try:
                jpegs.append(image if plain else encode_jpeg(decode_rgb(image)))
            except UnreadableImage as error:
                raise unreadable_record(self.shards[shard], offset, error) from error
        return jpegs

    def locate(self, index: int) -> str:
        return tfrecord.place(self.shards[int(self._shard_of(np.asarray(index)))], int(self._rows["offset"][index]))

    def _shard_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._shard_ends, indices, side="right")

    def _read_bytes(self, shard: int, offset: int, length: int) -> bytes:
        with reading(self.shards[shard]):
            if (descriptor := self._descriptors.get(shard)) is not None:
                return os.pread(descriptor, length, offset)
            descriptor = os.open(self.shards[shard], os.O_RDONLY)
            try:
                return os.pread(descriptor, length, offset)
            finally:
                # Opening costs a round trip on NFS, so shards stay open. Descriptors are numbered from the lowest
                # free one: this leaves half of the process's limit to others.
                has_room = descriptor < self._descriptor_ceiling
                if not (has_room and self._descriptors.setdefault(shard, descriptor) == descriptor):
                    os.close(descriptor)


def open_split(
    data_dir: Path,
    folder: str,
    prefix: str,
    label_base: int | None = None,
    on_progress: Callable[[], None] | None = None,
) -> Split:
    """Opens a prepared set, or Inception or TFDS records in place. Classes are settled for the folder as a whole."""
    require_existing(data_dir)
    shards = ShardFolder(data_dir / folder)
    shards.require_shards(prefix)
    index = shards.index(on_progress)
    return Split(shards.path, index.splits[prefix], shards.classes(index, label_base))


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
