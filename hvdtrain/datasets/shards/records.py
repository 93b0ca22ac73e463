"""Reads records by their place in a split's shards, and checks each."""

import os
import resource
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hvdtrain.datasets.files import reading
from hvdtrain.datasets.images import UnreadableImage, decode_rgb, encode_jpeg
from hvdtrain.datasets.shards import tfrecord
from hvdtrain.datasets.shards.examples import parse_example
from hvdtrain.datasets.shards.index import replaced_record, unreadable_record

# A record's address is its shard's number and then these fields of its row in the index.
ADDRESS_FIELDS = ("offset", "length", "checksum", "image_start", "image_length", "plain")

Fetch = Callable[[Path], None]  # returns once that shard is on the disk


class RecordReader:
    """Needs no index, so it is cheap to send to another process. Safe to call from many threads."""

    def __init__(self, shards: Sequence[Path], fetch: Fetch | None = None, white: int | None = None) -> None:
        self._shards = shards
        self._fetch = fetch
        self._white = white
        self._descriptors: dict[int, int] = {}
        self._descriptor_ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        weakref.finalize(self, _close_all, self._descriptors).atexit = False

    def __reduce__(self) -> tuple[type["RecordReader"], tuple[Sequence[Path], Fetch | None, int | None]]:
        return RecordReader, (self._shards, self._fetch, self._white)

    def read(self, addresses: np.ndarray) -> list[bytes]:
        """Upright grey or colour JPEGs, whatever the records hold."""
        rows = addresses.tolist()
        for shard, offset, length, *_ in rows:  # a slow disk then works on all of them at once
            if (descriptor := self._descriptors.get(shard)) is not None:
                os.posix_fadvise(descriptor, offset, length + tfrecord.FRAMING_BYTES, os.POSIX_FADV_WILLNEED)
        return [self._read_image(*row) for row in rows]

    def locate(self, address: np.ndarray) -> str:
        return tfrecord.place(self._shards[address[0]], int(address[1]))

    def source_name(self, address: np.ndarray) -> str:
        """What the image was called where it came from, or else where its record lies."""
        return parse_example(self._read_payload(*address[:4].tolist())).name or self.locate(address)

    def _read_image(
        self,
        shard: int,
        offset: int,
        length: int,
        indexed_checksum: int,
        image_start: int,
        image_length: int,
        plain: int,
    ) -> bytes:
        image = self._read_payload(shard, offset, length, indexed_checksum)[image_start : image_start + image_length]
        try:
            return image if plain else encode_jpeg(decode_rgb(image, self._white))
        except UnreadableImage as error:
            raise unreadable_record(self._shards[shard], offset, error) from error

    def _read_payload(self, shard: int, offset: int, length: int, indexed_checksum: int) -> bytes:
        path = self._shards[shard]
        with reading(path), self._opened(shard) as descriptor:
            record = os.pread(descriptor, length + tfrecord.FRAMING_BYTES, offset)
        payload, checksum = tfrecord.unframe(record, path, offset)
        if checksum != indexed_checksum:
            raise replaced_record(path, offset)
        return payload

    @contextmanager
    def _opened(self, shard: int) -> Iterator[int]:
        """Opening costs a round trip on NFS, so shards stay open while half of the process's limit is free."""
        if (descriptor := self._descriptors.get(shard)) is None:
            if self._fetch:
                self._fetch(self._shards[shard])
            descriptor = os.open(self._shards[shard], os.O_RDONLY)
            if descriptor < self._descriptor_ceiling:  # descriptors are numbered from the lowest free one
                self._descriptors.setdefault(shard, descriptor)
        try:
            yield descriptor
        finally:
            if self._descriptors.get(shard) != descriptor:
                os.close(descriptor)


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
