"""Chooses the client for an address. A cloud's library is imported only when one of its addresses is used."""

import functools
import importlib
import os
import threading
from typing import NamedTuple

from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra
from hvdtrain.stores.client import Client


class Cloud(NamedTuple):
    extra: str  # the pip extra, and also the name of the module in this package that has the client
    client: str
    library: str
    distribution: str
    endpoint_variables: tuple[str, ...]


CLOUDS = {
    "s3": Cloud("s3", "S3", "boto3", "boto3", ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")),
    "gs": Cloud("gcs", "Gcs", "google.cloud.storage", "google-cloud-storage", ("STORAGE_EMULATOR_HOST",)),
}
# These environment variables say where a store and its credentials are. None of them holds a secret.
SETTINGS = (
    *(name for cloud in CLOUDS.values() for name in cloud.endpoint_variables),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_CA_BUNDLE", "AWS_EC2_METADATA_DISABLED", "AWS_REQUEST_CHECKSUM_CALCULATION"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "NO_GCE_CHECK"),
)
_connecting = threading.Lock()


def endpoint(scheme: str) -> str:
    """Returns the endpoint that the environment sets, or "" for the cloud's default endpoint."""
    return next(filter(None, map(os.environ.get, CLOUDS[scheme].endpoint_variables)), "")


def client_for(scheme: str, bucket: str) -> Client:
    with _connecting:
        return _connect(scheme, bucket, endpoint(scheme))


@functools.cache
def _connect(scheme: str, bucket: str, _endpoint: str) -> Client:
    cloud = CLOUDS[scheme]
    require_extra(cloud.extra, cloud.library, f"{scheme}://{bucket}", cloud.distribution)
    kind = getattr(importlib.import_module(f"hvdtrain.stores.{cloud.extra}"), cloud.client)
    try:
        return kind(bucket)
    except Exception as error:  # nothing was sent yet, so a setting is wrong: a profile, an endpoint or a key file
        raise InputError(f"{scheme}://{bucket}: {str(error).rstrip('.')}. {kind.advice}") from error
