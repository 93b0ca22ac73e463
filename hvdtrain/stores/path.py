"""Represents an address such as s3://bucket/runs/first as a Path, so that reading code works on disks and stores."""

import fnmatch
import hashlib
import io
import os
import posixpath
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path, PosixPath
from typing import IO, Any, BinaryIO

from hvdtrain.errors import InputError
from hvdtrain.stores.client import Client, Damaged, Entry, Fault, Refused, Result, Unreachable
from hvdtrain.stores.clouds import CLOUDS, client_for, endpoint

Guard = Callable[[], None]  # runs before each attempt to change an object, and raises if that is no longer allowed

# A Path collapses the two slashes into one.
_ADDRESS = re.compile(rf"({'|'.join(CLOUDS)}):(?:/+|$)(.*)", re.IGNORECASE | re.DOTALL)


def store_path(text: str) -> "StorePath | None":
    """Parses an object store address. Returns None for a local path."""
    if not (address := _ADDRESS.fullmatch(text.strip())):
        return None
    path = StorePath(f"{address[1].lower()}:", address[2])
    if len(path.parts) < 2 or ".." in path.parts or not re.fullmatch(r"[\w.-]+", path.parts[1], re.ASCII):
        raise InputError(f"{text}: expected an address such as {address[1].lower()}://bucket/folder, with no `..`.")
    return path


class StorePath(PosixPath):
    """A path in an object store. A folder exists as long as there is an object below it."""

    writes_atomically = True  # an object appears only when it is whole

    def __str__(self) -> str:
        return f"{self.parts[0]}//{'/'.join(self.parts[1:])}"

    def __fspath__(self) -> str:
        """Raises InputError, because code that handles only disks would otherwise create a local folder `s3:`."""
        raise InputError(f"{self}: is in an object store, where a local path is needed. Copy it, or mount the bucket.")

    def __truediv__(self, other: Any) -> Any:
        """Joins paths. `..` is resolved here because stores do not support it, and an absolute path is local."""
        if posixpath.isabs(other):
            return Path(other)
        return StorePath(*self.parts[:2], posixpath.normpath(posixpath.join("/", self.key, other)).lstrip("/"))

    @property
    def key(self) -> str:
        return "/".join(self.parts[2:])

    def local_name(self) -> str:
        """Returns a name for a local folder that stands for this address."""
        digest = hashlib.sha256(f"{endpoint(self.parts[0][:-1])} {self}".encode(errors="replace")).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9_-]', '_', self.name)[:40]}-{digest[:12]}"

    def ask(self, request: Callable[[Client], Result], guard: Guard | None = None) -> Result:
        client = client_for(self.parts[0][:-1], self.parts[1])

        def attempt() -> Result:
            if guard:
                guard()
            return request(client)

        return client.with_retries(self, attempt)

    def objects(self, recursive: bool = True) -> dict[str, Entry]:
        """Returns the objects in this folder, keyed by their relative names."""
        return {name: entry for name, entry in self._below(recursive).items() if entry}

    def entry(self) -> Entry | None:
        """Returns the object's size and version, or None if there is no such object.

        Under an access policy that covers only one folder, the store refuses a request for a missing key instead of
        reporting it as missing. A listing that the policy allows is then used to find out.
        """
        try:
            return self.ask(lambda client: client.stat(self.key)) if self.key else None
        except FileNotFoundError:
            return None
        except Refused:
            with suppress(Refused):
                return self.parent.objects(recursive=False).get(self.name)
            self._below(recursive=False)  # if this listing is allowed, this path is the policy's own folder
            return None

    def upload(self, file: Path, guard: Guard | None = None) -> None:
        def send(client: Client) -> None:
            with file.open("rb") as content:
                client.put(self.key, content, os.fstat(content.fileno()).st_size)

        self.ask(send, guard)

    def download(self, into: BinaryIO, entry: Entry) -> None:
        """Downloads the object into `into`, resuming from its position, also after a broken connection.

        If the checksum is wrong, everything that was downloaded is discarded.
        """

        def receive(client: Client) -> None:
            try:
                if (start := into.tell()) < entry.size:
                    client.get(self.key, into, start, entry.version)
                if start and not _matches_checksum(client, self.key, into):
                    raise Damaged("the checksum is wrong")
            except Exception as error:
                if isinstance(error, Damaged) or client.classify_error(error) is Fault.DAMAGED:
                    into.seek(0)
                    into.truncate()
                raise

        while True:
            reached = into.tell()
            try:
                return self.ask(receive)
            except Unreachable:
                # A connection that keeps breaking may still finish, if each attempt makes progress.
                if into.tell() <= reached:
                    raise

    def delete(self, guard: Guard | None = None) -> None:
        with suppress(FileNotFoundError):
            self.ask(lambda client: client.delete(self.key), guard)

    def _below(self, recursive: bool) -> dict[str, Entry | None]:
        prefix = f"{self.key}/".lstrip("/")
        found = self.ask(lambda client: client.list(prefix, recursive))
        # Cloud consoles create a folder as an empty object whose key ends in a slash.
        names = {key[len(prefix) :] if entry else key[len(prefix) : -1]: entry for key, entry in found.items()}
        return {name: entry for name, entry in names.items() if not {"", ".", ".."} & {*name.split("/")}}

    # The remaining methods override pathlib's.

    def read_bytes(self) -> bytes:
        def receive(client: Client) -> bytes:
            client.get(self.key, content := io.BytesIO(), 0, None)
            return content.getvalue()

        try:
            return self.ask(receive)
        except Refused:
            self.stat()  # raises FileNotFoundError if the refusal only means that the object is missing
            raise

    def write_bytes(self, data: Any) -> int:
        self.ask(lambda client: client.put(self.key, io.BytesIO(data), len(data)))
        return len(data)

    def open(self, mode: str = "r", *args: Any, **how: Any) -> IO[Any]:  # type: ignore[override]
        if mode not in ("r", "rb"):
            return super().open(mode, *args, **how)
        content = io.BytesIO(self.read_bytes())
        return content if mode == "rb" else io.TextIOWrapper(content, "utf-8", how.get("errors"))

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Returns a stat result in which only the size is filled in."""
        if not (entry := self.entry()):
            raise FileNotFoundError(2, "No such object", str(self))
        return os.stat_result((0, 0, 0, 0, 0, 0, entry.size, 0, 0, 0))

    def is_file(self) -> bool:
        return self.entry() is not None

    def is_dir(self) -> bool:
        return bool(self._below(recursive=False))

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Generator["StorePath", None, None]:
        return (self / name for name in self._below(recursive=False))

    def glob(self, pattern: str) -> Generator["StorePath", None, None]:
        """Yields the matching entries of this folder only, without searching subfolders."""
        return (path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern))

    def mkdir(self, mode: int = 0o777, parents: bool = False, exist_ok: bool = False) -> None:
        pass

    def unlink(self, missing_ok: bool = False) -> None:
        self.delete()

    def absolute(self) -> "StorePath":
        return self

    def resolve(self, strict: bool = False) -> "StorePath":
        return self


def _matches_checksum(client: Client, key: str, file: BinaryIO) -> bool:
    try:
        file.seek(0)
        return client.matches_checksum(key, file)
    finally:
        file.seek(0, os.SEEK_END)
