"""Which image stands at each position of an epoch: each once, several times in a row, or every class equally often."""

import numpy as np

from hvdtrain.input.randomness import Stream, key, shuffled, uniforms
from hvdtrain.strategy.plan import PlannedPhase


class Order:
    """Of one phase. It has no state: what it keeps follows from the labels and the seed."""

    def __init__(self, seed: int, phase: PlannedPhase, labels: np.ndarray | None) -> None:
        self._seed = seed
        self._phase = phase
        if phase.settings.sampling == "balanced":
            assert labels is not None
            lots = uniforms(key(seed, Stream.WITHIN_CLASS), np.arange(len(labels)), 1)[:, 0]
            self._by_class = np.lexsort((lots, labels))
            _, self._firsts, self._counts = np.unique(labels[self._by_class], return_index=True, return_counts=True)

    def indices(self, epoch: int, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The images at `offsets` of each global batch that begins at one of `starts`, end to end."""
        settings = self._phase.settings
        if settings.repeats > 1:
            # Dealt out like cards, so that batch norm and mixup, which work within a slice, do not meet the copies.
            slices = self._phase.global_batch // settings.batch_size
            offsets = offsets % settings.batch_size * slices + offsets // settings.batch_size
        picks = (starts[:, None] + offsets).ravel() // settings.repeats
        if settings.sampling == "balanced":
            return self._balanced(epoch, picks)
        return shuffled(self._seed, epoch, picks, self._phase.images)

    def _balanced(self, epoch: int, picks: np.ndarray) -> np.ndarray:
        """Every class has as many turns in an epoch, and goes round its images from where the last epoch stopped."""
        classes = len(self._counts)
        turns_a_class = -(-self._phase.images // classes)
        turns, chosen = np.divmod(shuffled(self._seed, epoch, picks, turns_a_class * classes), classes)
        return self._by_class[self._firsts[chosen] + (epoch * turns_a_class + turns) % self._counts[chosen]]
