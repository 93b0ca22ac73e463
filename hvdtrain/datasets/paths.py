"""Checks on the paths that users give."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.stores.path import StorePath

_URL = re.compile(r"(?:^|/)(s3[an]?|gs|https?|hdfs):/+(.*)")  # Path turns s3://bucket into s3:/bucket


def require_local(path: Path) -> None:
    if not (url := _URL.search(str(path))) or (not isinstance(path, StorePath) and path.exists()):
        return
    address = f"{url[1]}://{url[2]}"
    how = (
        "Mount the bucket (`mount-s3 BUCKET /mnt/data`, or FSx for Lustre) and give the mounted path, "
        f"or copy it: `aws s3 sync {address} /local/data`"
        if url[1].startswith("s3")
        else "Mount it, or copy it to a local folder, and give that path"
    )
    raise InputError(f"{address}: only shards and runs may be at an address, and only at s3:// or gs://. {how}.")


def exists(path: Path) -> bool:
    """Returns whether the path exists. Returns False for an inaccessible local path, where pathlib would raise."""
    return path.exists() if isinstance(path, StorePath) else os.access(path, os.F_OK)


def require_existing(path: Path) -> None:
    if not isinstance(path, StorePath):
        require_local(path)
    if not exists(path):
        raise InputError(f"{path}: does not exist.{_what_is_near(path)} Check the path.")


def require_free_space(folder: Path, needed: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"{folder}: {purpose} needs about {needed / 1e6:,.0f} MB, but only {free / 1e6:,.0f} MB are free. "
            "Make room, or choose another folder."
        )


def some_of(names: Iterable[object], most: int = 8) -> str:
    """Formats names as a sorted list for a message, showing at most `most` of them."""
    ordered = sorted(map(str, names))
    rest = f" and {len(ordered) - most:,} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest or "nothing"


def _what_is_near(path: Path) -> str:
    try:
        if isinstance(path, StorePath) and not path.key:
            return ""
        return f" {path.parent} holds {some_of(entry.name for entry in path.parent.iterdir())}."
    except OSError:
        return ""
