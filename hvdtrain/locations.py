"""Where hvdtrain keeps its own files."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def user_path(text: str | Path) -> Path:
    """Expands `~` as a shell does: an unknown user's stays as typed, where pathlib would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def cache_dir() -> Path:
    """Holds only what can be made again: Horovod wheels, indexes of foreign records, downloads."""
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
