"""The TFRecord format. Each record holds a length, the length's checksum, a payload and the payload's checksum."""

import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c

from hvdtrain.errors import InputError

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
HEADER_BYTES = _HEADER.size
FRAMING_BYTES = _HEADER.size + _FOOTER.size
_MAX_PAYLOAD_BYTES = 1 << 30

RESTORE = "Copy the shard again, or prepare the set again."


def place(shard: object, offset: int) -> str:
    return f"{shard}, offset {offset}"


def damage(shard: object, offset: int, cause: str) -> InputError:
    return InputError(f"{place(shard, offset)}: {cause}. {RESTORE}")


def frame(payload: bytes) -> bytes:
    length_checksum = _checksum(struct.pack("<Q", len(payload)))
    return _HEADER.pack(len(payload), length_checksum) + payload + _FOOTER.pack(_checksum(payload))


def unframe(record: bytes, shard: object, offset: int) -> tuple[bytes, int]:
    """Returns the payload and checksum of the record at the start of `record`. `shard` and `offset` are for errors."""
    end = HEADER_BYTES + _payload_length(record, shard, offset)
    if len(record) < end + _FOOTER.size:
        raise damage(shard, offset, "the record is cut short")
    payload = record[HEADER_BYTES:end]
    (checksum,) = _FOOTER.unpack_from(record, end)
    if checksum != _checksum(payload):
        raise damage(shard, offset, "the record is damaged (its checksum does not match)")
    return payload, checksum


def read_records(stream: IO[bytes], shard: object) -> Iterator[tuple[int, bytes, int]]:
    """Yields the offset, payload and checksum of each record."""
    offset = 0
    while header := stream.read(HEADER_BYTES):
        record = header + stream.read(_payload_length(header, shard, offset) + _FOOTER.size)
        yield offset, *unframe(record, shard, offset)
        offset += len(record)
    if offset == 0:
        raise damage(shard, 0, "the shard is empty")


def _payload_length(record: bytes, shard: object, offset: int) -> int:
    if len(record) < HEADER_BYTES:
        raise damage(shard, offset, "the record is cut short")
    length, checksum = _HEADER.unpack_from(record)
    if checksum != _checksum(record[:8]):
        if offset == 0 and record.startswith(b"\x1f\x8b\x08"):
            raise InputError(f"{shard}: is compressed, so its records cannot be read in any order. Gunzip it.")
        raise damage(shard, offset, "the record is damaged (the checksum of its length does not match)")
    if length > _MAX_PAYLOAD_BYTES:
        raise damage(shard, offset, f"the record is larger than the limit of {_MAX_PAYLOAD_BYTES:,} bytes")
    return length


def _checksum(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
