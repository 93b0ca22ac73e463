"""Google Cloud Storage, through google-cloud-storage."""

import base64
from typing import BinaryIO

import google_crc32c
import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError, NotFound
from google.auth.exceptions import GoogleAuthError, OAuthError, RefreshError, TransportError
from google.cloud.storage import Client as GoogleClient
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from hvdtrain.errors import InputError
from hvdtrain.stores.client import BLOCK_BYTES, TIMEOUT_SECONDS, Client, Entry, Fault, fault_of_status

_ONCE = {"timeout": TIMEOUT_SECONDS, "retry": None}
# The library sends each chunk, 100 MiB by default, in one call that must finish within the connect timeout. This chunk
# size and timeout allow each upload to be as slow as 0.1 Mbit/s.
_CHUNK_BYTES = 8 << 20
_ONCE_AND_SLOWLY = _ONCE | {"timeout": (20 * TIMEOUT_SECONDS, TIMEOUT_SECONDS)}
_BROKEN_CONNECTIONS = (ConnectionError, requests.RequestException, urllib3.exceptions.HTTPError, TransportError)


class Gcs(Client):
    advice = "Check the bucket's name, and that this host has Application Default Credentials that allow it."

    def __init__(self, bucket: str) -> None:
        super().__init__()
        self._bucket = GoogleClient(project=None).bucket(bucket)  # access to objects needs no project

    def list(self, prefix: str, recursive: bool) -> dict[str, Entry | None]:
        blobs = self._bucket.list_blobs(prefix=prefix, delimiter=None if recursive else "/", **_ONCE)
        try:
            found = {blob.name: Entry(blob.size or 0, str(blob.generation)) for blob in blobs}
        except NotFound as error:
            raise InputError(f"gs://{self._bucket.name}: there is no such bucket. Check its name.") from error
        return dict.fromkeys(blobs.prefixes) | found

    def stat(self, key: str) -> Entry:
        (blob := self._bucket.blob(key)).reload(**_ONCE)
        return Entry(blob.size or 0, str(blob.generation))

    def get(self, key: str, into: BinaryIO, start: int, version: str | None) -> None:
        generation = int(version) if version else None
        self._bucket.blob(key).download_to_file(into, start=start or None, if_generation_match=generation, **_ONCE)

    def matches_checksum(self, key: str, content: BinaryIO) -> bool:
        (blob := self._bucket.blob(key)).reload(**_ONCE)
        checksum = google_crc32c.Checksum()
        while block := content.read(BLOCK_BYTES):
            checksum.update(block)
        return not blob.crc32c or base64.b64decode(blob.crc32c) == checksum.digest()

    def put(self, key: str, content: BinaryIO, size: int) -> None:
        self._bucket.blob(key, chunk_size=_CHUNK_BYTES).upload_from_file(content, size=size, **_ONCE_AND_SLOWLY)

    def replace(self, key: str, content: bytes, version: str | None) -> str | None:
        (blob := self._bucket.blob(key)).upload_from_string(content, if_generation_match=int(version or 0), **_ONCE)
        return str(blob.generation)

    def delete_old(self, key: str, version_id: str) -> bool:
        old = self._bucket.get_blob(key, generation=int(version_id), **_ONCE)
        if old is None or str(old.generation) != version_id:
            return False
        old.delete(**_ONCE)
        return True

    def delete(self, key: str) -> None:
        self._bucket.delete_blob(key, **_ONCE)

    def classify_error(self, error: Exception) -> Fault | None:
        if isinstance(error, GoogleAPICallError):
            return fault_of_status(error.code or 500)
        if isinstance(error, InvalidResponse):
            return fault_of_status(error.response.status_code)
        if isinstance(error, DataCorruption):
            return Fault.DAMAGED
        if isinstance(error, _BROKEN_CONNECTIONS):
            return Fault.PASSING
        if isinstance(error, RefreshError | OAuthError):
            return Fault.PASSING if error.retryable else Fault.NO_TOKEN
        return Fault.REFUSED if isinstance(error, GoogleAuthError) else None
