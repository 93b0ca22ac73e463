"""Reads records by their position in a split's shards, and verifies their checksums."""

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

# A record's address is its shard's number, followed by these fields of its row in the index.
ADDRESS_FIELDS = ("offset", "length", "checksum", "image_start", "image_length", "plain")

Fetch = Callable[[Path], None]  # a function that returns once the given shard is on the local disk


class RecordReader:
    """Reads records by address. It is thread-safe, and holds no index, so it is cheap to send to another process."""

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
        """Returns the images as upright grey or colour JPEGs, whatever format the records hold."""
        rows = addresses.tolist()
        for shard, offset, length, *_ in rows:  # request all records first, so that a slow disk reads them in parallel
            if (descriptor := self._descriptors.get(shard)) is not None:
                os.posix_fadvise(descriptor, offset, length + tfrecord.FRAMING_BYTES, os.POSIX_FADV_WILLNEED)
        return [self._read_image(*row) for row in rows]

    def locate(self, address: np.ndarray) -> str:
        return tfrecord.place(self._shards[address[0]], int(address[1]))

    def source_name(self, address: np.ndarray) -> str:
        """Returns the image's name in its source, or the record's location if no name is stored."""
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
        """Yields a file descriptor for the shard.

        Opening a file costs a round trip on NFS, so shards stay open as long as half of the process's limit on open
        files is free.
        """
        if (descriptor := self._descriptors.get(shard)) is None:
            if self._fetch:
                self._fetch(self._shards[shard])
            descriptor = os.open(self._shards[shard], os.O_RDONLY)
            if descriptor < self._descriptor_ceiling:  # a new descriptor always gets the lowest free number
                self._descriptors.setdefault(shard, descriptor)
        try:
            yield descriptor
        finally:
            if self._descriptors.get(shard) != descriptor:
                os.close(descriptor)


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
