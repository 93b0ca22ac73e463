"""The buffers that hold batches of images. They are reused, because fresh memory pages cost as much as a resize."""

import math
import mmap
import os
import weakref
from collections import deque

import numpy as np

from hvdtrain.input.pinning import Pages
from hvdtrain.input.shared_memory import SharedFile


class BatchMemory:
    """A pool of numbered buffers of one size. They are page-aligned, so TensorFlow uses them without a copy."""

    def __init__(self, largest_batch: int, file: SharedFile | None, gpu: int | None = None) -> None:
        """With a `file`, other processes can write into the buffers. With a `gpu`, they are pinned."""
        self._gpu = gpu
        self.file = file
        self._size = -(-largest_batch // mmap.PAGESIZE) * mmap.PAGESIZE
        self._buffers: dict[int, Pages] = {}
        self._free: deque[int] = deque()

    def __reduce__(self) -> tuple[type["BatchMemory"], tuple[int, SharedFile | None]]:
        return BatchMemory, (self._size, self.file)

    def lend(self, shape: tuple[int, ...]) -> tuple[int, np.ndarray]:
        """Returns a free buffer's number and an array in it. The buffer is free again once nothing refers to the
        array."""
        number = self._free.pop() if self._free else len(self._buffers)
        is_new = number == len(self._buffers)
        if self.file and is_new:
            os.ftruncate(self.file.descriptor, (number + 1) * self._size)
        array = self.view(number, shape, first_row=0)
        if self._gpu is not None and is_new:
            self._buffers[number].pin(self._gpu)
        weakref.finalize(array, self._free.append, number).atexit = False
        return number, array

    def view(self, number: int, shape: tuple[int, ...], first_row: int) -> np.ndarray:
        if number not in self._buffers:
            self._buffers[number] = (
                Pages(self.file.descriptor, self._size, offset=number * self._size)
                if self.file
                else Pages(-1, self._size, mmap.MAP_PRIVATE)
            )
        return np.ndarray(shape, np.uint8, self._buffers[number], first_row * math.prod(shape[1:]))
