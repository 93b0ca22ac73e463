"""Presents uncompressed pixels as a PGM or PPM file, the simplest format, so that they need no separate code path."""

import io
from dataclasses import dataclass
from typing import IO

import numpy as np

from hvdtrain.datasets.files import File, Slice


@dataclass(frozen=True, slots=True)
class RawPixels(File):
    planes: Slice  # one plane for grey, or else all red values, then all green, then all blue
    height: int
    width: int

    def __str__(self) -> str:
        return str(self.planes)

    def open(self) -> IO[bytes]:
        pixels = np.frombuffer(self.planes.read(), np.uint8).reshape(-1, self.height * self.width)
        kind = "P5" if len(pixels) == 1 else "P6"
        return io.BytesIO(f"{kind} {self.width} {self.height} 255 ".encode() + pixels.T.tobytes())

    @property
    def size(self) -> int:
        return self.planes.size + 32  # with room for the header

    @property
    def position(self) -> tuple[str, int]:
        return self.planes.position

    @property
    def container(self) -> File:
        return self.planes.parent
