"""Labels of multi-label data.

Each combination of classes that occurs is listed once, and an image's label is the index of its combination.
"""

import itertools
from collections.abc import Sequence

import numpy as np

LAYOUT = "multi-label"
Combinations = Sequence[Sequence[int]]  # each combination is in ascending order, and may be empty


class LabelSets:
    def __init__(self, combinations: Combinations, classes: int) -> None:
        self._classes = classes
        self._members = np.fromiter(itertools.chain.from_iterable(combinations), np.int32)
        self._sizes = np.fromiter(map(len, combinations), np.int64)
        self._starts = self._sizes.cumsum() - self._sizes

    def pairs(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns two arrays with an entry per class of each image: the image's index in `labels`, and the class."""
        sizes = self._sizes[labels]
        images = np.repeat(np.arange(len(labels)), sizes)
        within = np.arange(len(images)) - (sizes.cumsum() - sizes)[images]
        return images, self._members[self._starts[labels][images] + within]

    def multi_hot(self, labels: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(labels), self._classes), np.int8)
        rows[self.pairs(labels)] = 1
        return rows

    def counts(self, labels: np.ndarray) -> np.ndarray:
        """Returns how many of these images each class has."""
        return np.bincount(self.pairs(labels)[1], minlength=self._classes)

    def rarest(self, labels: np.ndarray) -> np.ndarray:
        """Returns each image's rarest class. An image with no class gets the number after the last class."""
        by_rarity = np.append(np.argsort(self.counts(labels), kind="stable"), self._classes)
        images, classes = self.pairs(labels)
        places = np.full(len(labels), self._classes)
        np.minimum.at(places, images, np.argsort(by_rarity)[classes])
        return by_rarity[places].astype(np.int32)
