"""Where hvdtrain keeps its own files."""

import os
from pathlib import Path

from hvdtrain.stores.path import store_path

_PACKAGE = Path(__file__).resolve().parent


def user_path(text: str | Path) -> Path:
    """Returns an object store path for a store's URL, or else a local path with `~` expanded.

    `~` is expanded as in a shell, because pathlib raises an error if it cannot find the home folder.
    """
    return store_path(str(text)) or Path(os.path.expanduser(text))  # noqa: PTH111


def cache_dir() -> Path:
    """Returns the cache folder, which holds only files that can be recreated.

    These are Horovod wheels, indexes of records written by other tools, downloads, and local copies of buckets.
    """
    if chosen := os.environ.get("HVDTRAIN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdtrain"


def pipelines_dir() -> Path:
    return _shipped("pipelines", "pipelines")


def launch_dir() -> Path:
    return _shipped("launch_files", "launch")


def _shipped(in_wheel: str, in_checkout: str) -> Path:
    installed = _PACKAGE / in_wheel
    return installed if installed.is_dir() else _PACKAGE.parent / in_checkout
