"""Where a cache keeps each image. A slot holds the pixels of one image at one of the JPEG decoder's scales."""

from collections.abc import Iterable

import numpy as np

from hvdtrain.input.decoding import shrinks_for

NO_SLOT = -1
_NARROWEST_SHRUNK = 16  # in narrower images, the scale that the decoder picks depends on the window


class Slots:
    """The layout of a cache. If the images do not all fit in `budget` bytes, only the first ones get slots."""

    def __init__(self, sizes: np.ndarray, output_sizes: Iterable[tuple[int, int]], budget: float) -> None:
        furthest = np.max([shrinks_for(sizes, size) for size in output_sizes], axis=0)
        self.shrinks = 2 ** np.arange(int(furthest.max()).bit_length())
        is_needed = self.shrinks <= furthest[:, None]
        is_possible = is_needed & ((self.shrinks == 1) | (sizes[:, 1:] >= _NARROWEST_SHRUNK))
        lengths = 3 * (-(-sizes[:, None] // self.shrinks[:, None])).prod(axis=2, dtype=np.int64) * is_possible
        ends = lengths.cumsum().reshape(lengths.shape)
        is_kept = is_possible & (ends <= budget)
        self.offsets = np.where(is_kept, ends - lengths, NO_SLOT)  # for each image and scale
        self.bytes = int(ends[is_kept].max(initial=0))
        self.share = self.bytes / int(ends[-1, -1])
        self.hold_all = bool((is_kept == is_needed).all())

    def of(self, indices: np.ndarray, shrinks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slot number of each image at its scale, and the slot's byte offset or NO_SLOT."""
        numbers = indices * len(self.shrinks) + np.searchsorted(self.shrinks, shrinks)
        return numbers, self.offsets.ravel()[numbers]
