"""The demo's data: Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), or generated pictures if it is unavailable."""

import gzip
import hashlib
import http.client
import struct
import urllib.request
import zlib
from pathlib import Path

import numpy as np

from hvdtrain.atomic import write_atomically
from hvdtrain.locations import cache_dir
from hvdtrain.terminal import say, warn

DEBIAN_COPY = Path("/usr/share/datasets/fashion-mnist")
ADDRESS = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/"
# These are the checksums of the decompressed files, because packagers recompress them.
SHA256 = {
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
_SIDE = 28


def demo_source() -> tuple[str, Path]:
    """Returns the name of the demo's data set and the folder of its IDX files."""
    if all((DEBIAN_COPY / name).exists() for name in SHA256):
        return "fashion-mnist", DEBIAN_COPY
    try:
        return "fashion-mnist", _download(cache_dir() / "fashion-mnist")
    except (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException) as error:
        warn(
            f"Fashion-MNIST cannot be downloaded ({error}), so the demo uses GENERATED pictures, and its accuracy "
            "says nothing about real ones. Debian's package dataset-fashion-mnist has the real set."
        )
        return "generated-pictures", _generate(cache_dir() / "generated-pictures")


def _download(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, expected in SHA256.items():
        if not (folder / name).exists():
            say(f"Downloading {ADDRESS}{name}")
            with urllib.request.urlopen(ADDRESS + name, timeout=30) as response:
                content = response.read()
            if hashlib.sha256(gzip.decompress(content)).hexdigest() != expected:
                raise ValueError(f"{name} does not match its checksum")
            write_atomically(folder / name, content)
    return folder


def _generate(folder: Path) -> Path:
    """Writes IDX files of noisy concentric rings, whose spacing depends on the class, and returns the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    axis = np.arange(_SIDE)
    for split, count in (("train", 10_000), ("t10k", 2_000)):
        labels = random.integers(0, 10, count, np.uint8)
        y, x = random.uniform(0, _SIDE, (2, count, 1, 1))
        rings = np.sin(np.hypot(axis[:, None] - y, axis - x) * 0.3 * 1.2 ** labels[:, None, None])
        pixels = (110 + 80 * rings + random.normal(0, 20, rings.shape)).clip(0, 255).astype(np.uint8)
        for kind, values in (("images-idx3", pixels), ("labels-idx1", labels)):
            header = struct.pack(f">xxBB{values.ndim}I", 8, values.ndim, *values.shape)
            write_atomically(folder / f"{split}-{kind}-ubyte.gz", gzip.compress(header + values.tobytes(), 1, mtime=0))
    return folder
