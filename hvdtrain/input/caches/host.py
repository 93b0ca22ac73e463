"""A cache of decoded images that all ranks on a host share. The first worker that needs an image fills its slot."""

import mmap
import os
from contextlib import suppress

import numpy as np

from hvdtrain.input.augmentation.crops import Crop
from hvdtrain.input.caches.slots import NO_SLOT
from hvdtrain.input.decoding import resize_into
from hvdtrain.input.shared_memory import SharedFile


class HostCache:
    """The cache, in a shared file: one byte for each slot that says whether it is filled, and then the slots.

    The slots are read and written with system calls rather than mapped, because page tables for all of ImageNet would
    cost each worker 250 MB."""

    def __init__(self, file: SharedFile, slot_count: int) -> None:
        self.file = file
        self._start = slot_count
        os.posix_fallocate(file.descriptor, 0, slot_count)
        self._is_filled = np.frombuffer(mmap.mmap(file.descriptor, slot_count), bool)

    def __reduce__(self) -> tuple[type["HostCache"], tuple[SharedFile, int]]:
        return HostCache, (self.file, self._start)

    def fill(self, slot: int, offset: int, pixels: np.ndarray) -> None:
        """Stores a decoded image in its slot.

        The slot is marked as filled last, so nobody reads half an image. No lock is needed, because two workers that
        fill a slot at once write the same bytes."""
        with suppress(OSError):  # without room, the image is decoded again next time
            if os.pwrite(self.file.descriptor, pixels.data, self._start + offset) == pixels.nbytes:
                self._is_filled[slot] = True

    def draw_crops(self, crops: np.ndarray, images: np.ndarray) -> np.ndarray:
        """Writes the crops of the cached images into `images`, and returns the row numbers of the other crops.

        `crops` has the columns of `Crop`."""
        crop = Crop(*crops.T)
        is_held = self._is_filled[crop.slot] & (crop.offset != NO_SLOT)
        held = zip(np.flatnonzero(is_held).tolist(), _reads(crop)[is_held].tolist(), strict=True)
        for row, (start, length, height, width, stride, flips) in held:
            pixels = os.pread(self.file.descriptor, length, self._start + start)
            resize_into(np.ndarray((height, width, 3), np.uint8, pixels, 0, (stride, 3, 1)), flips, images[row])
        return np.flatnonzero(~is_held)


def _reads(crop: Crop[np.ndarray]) -> np.ndarray:
    """Returns a row for each crop: the start and length of its bytes, then its height, width, stride and flips.

    The bytes run from the window's first pixel to its last, so that a single read fetches them."""
    top, left, height, width = np.array(crop.window) // crop.shrink
    stride = 3 * -(-crop.image_width // crop.shrink)
    start = crop.offset + top * stride + 3 * left
    length = (height - 1) * stride + 3 * width
    return np.column_stack([start, length, height, width, stride, crop.flips])
