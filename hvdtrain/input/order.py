"""The order of the images in an epoch: a plain shuffle, repeated augmentation, or class-balanced sampling."""

import numpy as np

from hvdtrain.input.randomness import Stream, key, shuffled, uniforms
from hvdtrain.strategy.plan import PlannedPhase


class Order:
    """The order of one phase's images. It never changes: all that it stores follows from the labels and the seed."""

    def __init__(self, seed: int, phase: PlannedPhase, labels: np.ndarray | None) -> None:
        self._seed = seed
        self._phase = phase
        if phase.settings.sampling == "balanced":
            assert labels is not None
            sort_keys = uniforms(key(seed, Stream.WITHIN_CLASS), np.arange(len(labels)), 1)[:, 0]
            self._by_class = np.lexsort((sort_keys, labels))
            _, self._firsts, self._counts = np.unique(labels[self._by_class], return_index=True, return_counts=True)

    def indices(self, epoch: int, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Returns the indices of the images at `offsets` in each global batch that begins at one of `starts`.

        The batches are concatenated into one flat array."""
        settings = self._phase.settings
        if settings.repeats > 1:
            # Spread an image's copies over the slices, so that batch norm and mixup, which work within a slice, do not
            # see the same image twice.
            slices = self._phase.global_batch // settings.batch_size
            offsets = offsets % settings.batch_size * slices + offsets // settings.batch_size
        picks = (starts[:, None] + offsets).ravel() // settings.repeats
        if settings.sampling == "balanced":
            return self._balanced(epoch, picks)
        return shuffled(self._seed, epoch, picks, self._phase.images)

    def _balanced(self, epoch: int, picks: np.ndarray) -> np.ndarray:
        """Returns image indices such that every class is sampled equally often in an epoch.

        Each class cycles through its images, continuing from where the previous epoch stopped."""
        classes = len(self._counts)
        turns_a_class = -(-self._phase.images // classes)
        turns, chosen = np.divmod(shuffled(self._seed, epoch, picks, turns_a_class * classes), classes)
        return self._by_class[self._firsts[chosen] + (epoch * turns_a_class + turns) % self._counts[chosen]]
