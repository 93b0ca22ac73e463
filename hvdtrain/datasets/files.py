"""Small objects that refer to files on disk or inside archives, so that any process can read a file on demand."""

import bz2
import functools
import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from hvdtrain.errors import InputError
from hvdtrain.text_files import decode_text

MAX_FILE_BYTES = 512 << 20

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


class File(ABC):
    """A file on disk or inside another file. `str(file)` gives its location, for use in messages."""

    __slots__ = ()

    @abstractmethod
    def open(self) -> IO[bytes]:
        """Returns a seekable stream. Seeking backwards is slow in compressed files."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def position(self) -> tuple[str, int]:
        """Returns a sort key that puts files into the order in which they are quickest to read."""
        return str(self), 0

    @property
    def container(self) -> "File | None":
        """Returns the file that contains this file, such as an archive, or None."""
        return None

    def start(self, count: int) -> bytes:
        with reading(self), self.open() as stream:
            return stream.read(count)

    def read(self) -> bytes:
        if (size := self.size) > MAX_FILE_BYTES:
            raise InputError(f"{self}: is larger than the limit of {MAX_FILE_BYTES:,} bytes. Is it the right file?")
        return self.start(size)

    def text(self) -> str:
        return decode_text(self.read(), self)


@dataclass(frozen=True, slots=True)
class DiskFile(File):
    path: str

    def __str__(self) -> str:
        return self.path

    def open(self) -> IO[bytes]:
        return open(self.path, "rb")  # noqa: PTH123  (creating a Path costs more than the call)

    @property
    def size(self) -> int:
        with reading(self):
            return os.stat(self.path).st_size  # noqa: PTH116


@dataclass(frozen=True, slots=True)
class Slice(File):
    """A range of bytes in another file, such as a tar member, a record's image or a row of pixels."""

    parent: File
    name: str
    offset: int
    length: int

    def __str__(self) -> str:
        return f"{self.parent}:{self.name}"

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Window(self))

    @property
    def size(self) -> int:
        return self.length

    @property
    def position(self) -> tuple[str, int]:
        path, offset = self.parent.position
        return path, offset + self.offset

    @property
    def container(self) -> File:
        return self.parent

    def start(self, count: int) -> bytes:
        with reading(self):
            return self.read_at(0, count)

    def read_at(self, offset: int, count: int) -> bytes:
        count = max(0, min(count, self.length - offset))
        stream = _kept_stream(self.parent)
        stream.seek(self.offset + offset)
        if len(content := stream.read(count)) < count:
            raise EOFError("the file is cut short")
        return content


@dataclass(frozen=True, slots=True)
class ZipMember(File):
    parent: File
    name: str
    offset: int

    def __str__(self) -> str:
        return f"{self.parent}:{self.name}"

    def open(self) -> IO[bytes]:
        try:
            return kept_zip(self.parent).open(self.name)
        except RuntimeError as error:  # the member is encrypted, or its compression method is unknown
            raise InputError(f"{self}: cannot be read: {error}. Unpack the archive with unzip.") from error

    @property
    def size(self) -> int:
        return kept_zip(self.parent).getinfo(self.name).file_size

    @property
    def position(self) -> tuple[str, int]:
        return str(self.parent), self.offset

    @property
    def container(self) -> File:
        return self.parent


@dataclass(frozen=True, slots=True)
class AbsentFile(File):
    """A missing file that a list file or a link refers to. Reading it raises an error that says why it is missing."""

    place: str
    cause: str

    def __str__(self) -> str:
        return self.place

    def open(self) -> IO[bytes]:
        raise InputError(f"{self}: {self.cause}.")

    @property
    def size(self) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class _Decompressed(File):
    parent: File
    signature: bytes

    def __str__(self) -> str:
        return str(self.parent)

    def open(self) -> IO[bytes]:
        return _DECOMPRESSORS[self.signature](self.parent.open())

    @property
    def size(self) -> int:
        with reading(self), self.open() as stream:
            return stream.seek(0, io.SEEK_END)

    @property
    def position(self) -> tuple[str, int]:
        path, offset = self.parent.position
        return f"{path}\0{offset:020}", 0

    @property
    def container(self) -> File:
        return self.parent


def decompressed(file: File) -> File:
    """Returns a File that reads the decompressed contents of a gzip, bzip2 or xz file. Returns other files as is."""
    signature = file.start(3)
    return _Decompressed(file, signature) if signature in _DECOMPRESSORS else file


@contextmanager
def reading(file: object) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None)
        fix = "Check its path and permissions" if cause else "Download or copy it again"
        raise InputError(f"{file}: cannot be read: {cause or error}. {fix}.") from error


@functools.lru_cache(maxsize=4)
def kept_zip(file: File) -> zipfile.ZipFile:
    return zipfile.ZipFile(file.open())


@functools.lru_cache(maxsize=8)
def _kept_stream(file: File) -> IO[bytes]:
    """Returns a cached open stream, so that reading a compressed archive's members in order decompresses it once."""
    return file.open()


def forget_open_files() -> None:
    kept_zip.cache_clear()
    _kept_stream.cache_clear()


class _Window(io.RawIOBase):
    def __init__(self, part: Slice) -> None:
        self._part = part
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._part.length)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = self._part.read_at(self._at, len(buffer))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)
