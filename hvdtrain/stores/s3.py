"""Amazon S3 and the servers that speak its protocol, through boto3."""

import base64
import shutil
import zlib
from contextlib import closing
from typing import BinaryIO

import boto3
import urllib3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from hvdtrain.stores.client import (
    BLOCK_BYTES,
    CONNECTIONS,
    TIMEOUT_SECONDS,
    Changed,
    Client,
    Entry,
    Fault,
    fault_of_status,
)

# With these settings most shards take one request, and all transfers together fit in the connection pool.
_PARTS = TransferConfig(multipart_threshold=64 << 20, multipart_chunksize=16 << 20, max_concurrency=4)
_BROKEN_CONNECTIONS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_FAULTS_BY_CODE = {
    "NoSuchBucket": Fault.REFUSED,
    "InvalidRange": Fault.CHANGED,
    "BadDigest": Fault.DAMAGED,
    "ConditionalRequestConflict": Fault.PASSING,  # another write is in progress, and may still fail
    "NoSuchUpload": Fault.PASSING,
    # These errors have status 400 but are temporary. The last two come from STS, when a role's credentials are renewed.
    "RequestTimeout": Fault.PASSING,
    "Throttling": Fault.PASSING,
    "IDPCommunicationError": Fault.PASSING,
}


class S3(Client):
    advice = (
        "Check the bucket's name, and that this host has AWS credentials that allow it. "
        "`hvdtrain launch` passes keys to other hosts only with -x."
    )

    def __init__(self, bucket: str) -> None:
        super().__init__()
        self._bucket = bucket
        config = Config(
            connect_timeout=TIMEOUT_SECONDS,
            read_timeout=TIMEOUT_SECONDS,
            max_pool_connections=CONNECTIONS,
            # boto3 retries a failed part, so that one bad part does not restart the whole upload.
            retries={"mode": "standard", "total_max_attempts": 2},
        )
        self._s3 = boto3.Session().client("s3", config=config)
        self._quotes_etags = True

    def list(self, prefix: str, recursive: bool) -> dict[str, Entry | None]:
        found: dict[str, Entry | None] = {}
        how = {} if recursive else {"Delimiter": "/"}
        for page in self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, **how):
            found |= {it["Key"]: Entry(it["Size"], it["ETag"]) for it in page.get("Contents", [])}
            found |= dict.fromkeys(it["Prefix"] for it in page.get("CommonPrefixes", []))
        return found

    def stat(self, key: str) -> Entry:
        answer = self._s3.head_object(Bucket=self._bucket, Key=key)
        return Entry(answer["ContentLength"], answer["ETag"])

    def get(self, key: str, into: BinaryIO, start: int, version: str | None) -> None:
        answer = self._s3.get_object(Bucket=self._bucket, Key=key, **({"Range": f"bytes={start}-"} if start else {}))
        with closing(answer["Body"]) as body:
            if version and answer["ETag"].strip('"') != version.strip('"'):
                raise Changed(key)
            shutil.copyfileobj(body, into, BLOCK_BYTES)

    def matches_checksum(self, key: str, content: BinaryIO) -> bool:
        """Compares `content` with the CRC32 that boto3 stores on upload.

        After a multipart upload, the stored value is a checksum of the parts' checksums and ends in -N. It cannot be
        compared, so the result is True.
        """
        answer = self._s3.head_object(Bucket=self._bucket, Key=key, ChecksumMode="ENABLED")
        stored = answer.get("ChecksumCRC32")
        if not stored or "-" in stored or answer.get("ChecksumType") == "COMPOSITE":
            return True
        checksum = 0
        while block := content.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
        return base64.b64decode(stored) == checksum.to_bytes(4)

    def put(self, key: str, content: BinaryIO, size: int) -> None:
        self._s3.upload_fileobj(content, self._bucket, key, Config=_PARTS)

    def replace(self, key: str, content: bytes, version: str | None) -> str | None:
        """Writes the object conditionally, trying the ETag both with and without quotes.

        HTTP requires the quotes, but Ceph and DigitalOcean Spaces match an ETag only without them.
        """

        def put(quoted: bool) -> str | None:
            etag = version and version.strip('"')
            condition = {"IfMatch": f'"{etag}"' if quoted else etag} if etag else {"IfNoneMatch": "*"}
            version_id = self._s3.put_object(Bucket=self._bucket, Key=key, Body=content, **condition).get("VersionId")
            self._quotes_etags = quoted
            # With versioning suspended, every write has the ID "null".
            return None if version_id == "null" else version_id

        try:
            return put(self._quotes_etags)
        except exceptions.ClientError as error:
            if version is None or self.classify_error(error) is not Fault.CHANGED:
                raise
        return put(not self._quotes_etags)

    def delete_old(self, key: str, version_id: str) -> bool:
        self._s3.delete_object(Bucket=self._bucket, Key=key, VersionId=version_id)
        return True

    def delete(self, key: str) -> None:
        self._s3.delete_object(Bucket=self._bucket, Key=key)

    def classify_error(self, error: Exception) -> Fault | None:
        if isinstance(error, exceptions.ClientError):
            code = error.response["Error"].get("Code")
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            return _FAULTS_BY_CODE.get(code) or fault_of_status(status)
        if isinstance(error, Changed):
            return Fault.CHANGED
        if isinstance(error, exceptions.FlexibleChecksumError):
            return Fault.DAMAGED
        if isinstance(error, _BROKEN_CONNECTIONS):
            return Fault.PASSING
        # botocore has no class for credentials that are still expired after a refresh.
        is_still_expired = isinstance(error, RuntimeError) and "still expired" in str(error)
        if is_still_expired or isinstance(error, exceptions.CredentialRetrievalError):
            return Fault.NO_TOKEN
        return Fault.REFUSED if isinstance(error, exceptions.BotoCoreError) else None
