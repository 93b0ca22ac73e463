"""Reads and writes DEST/manifest.json, which records what `prepare` made and from what source.

The manifest is written last, so its presence also shows that the data set is complete.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hvdtrain.atomic import write_atomically
from hvdtrain.datasets.left_out import LeftOut
from hvdtrain.errors import InputError

MANIFEST_VERSION = 3
MANIFEST_NAME = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    signature: str  # a digest of the source's list of files and of the settings
    source_layout: str
    sizes: list[int]
    seed: int
    splits: dict[str, int]
    class_names: list[str]
    skipped: list[str]
    label_base: int = 1
    left_out: list[LeftOut] = field(default_factory=list)  # not in version 1
    # The next four fields are not in versions 1 and 2.
    val_fraction: float | None = None  # 0 if no validation split was cut
    white: int | None = None  # the white level of the images that had more than 8 bits
    contents: str | None = None  # a digest of the bytes of all images
    stamp: str | None = None  # a digest of the times at which the image files were changed
    version: int = MANIFEST_VERSION

    def document(self) -> dict[str, Any]:
        """Returns the manifest as the dictionary that `prepare` reports as its result."""
        return {"layout": self.source_layout, "classes": len(self.class_names), **asdict(self)}


def save_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST_NAME, json.dumps({"version": manifest.version, **asdict(manifest)}, indent=1))


def load_manifest(folder: Path) -> Manifest | None:
    """Returns the folder's manifest, or None if there is none or another program wrote it."""
    path = folder / MANIFEST_NAME
    try:
        document = json.loads(path.read_bytes())
        version = document["version"]
        _ = document["source_layout"]
        if version not in range(1, MANIFEST_VERSION + 1):
            raise InputError(
                f"{path}: has version {version}, and this hvdtrain reads up to {MANIFEST_VERSION}. Upgrade hvdtrain."
            )
        return Manifest(**document | {"left_out": [LeftOut(**part) for part in document.get("left_out", [])]})
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
