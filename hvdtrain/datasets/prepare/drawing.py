"""The random choices of `prepare`: the order of the records, and which images are held out for validation."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvdtrain.datasets.shards.names import TRAIN
from hvdtrain.datasets.sources.source import Sample, Source
from hvdtrain.errors import InputError

UNDECIDED = -1  # the "side" of an image that has no split yet; side 0 is train and side 1 is validation
_KEY_RANGE = 2**64
_NO_CLASS = -1
# A class whose validation share is fewer pictures than this gets exactly its share, because independent random draws
# might give it none or twice as many.
_ENOUGH_FOR_CHANCE = 10


class _Picture(NamedTuple):
    rows: Sequence[int]
    classes: tuple[int, ...]
    key: int
    side: int  # the split that was decided beforehand, or UNDECIDED


def random_key(*words: object) -> int:
    """Returns a random number that depends only on `words`, and not on the order of a listing or on a library."""
    text = " ".join(map(str, words)).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def shuffle(samples: Sequence[Sample], rows: np.ndarray, seed: int) -> np.ndarray:
    keys = [random_key("order", seed, samples[row].label, samples[row].name) for row in rows.tolist()]
    return rows[np.argsort(np.array(keys, np.uint64), kind="stable")]


def usual_validation_share(source: Source) -> float:
    """Returns the default fraction of images to hold out for validation.

    A small data set gives a fifth. A large data set gives enough images to measure accuracy to about one point, and
    each class's accuracy roughly.
    """
    return min(0.2, max(2000, 10 * len(source.class_names)) / len(source.splits[TRAIN]))


def cut_validation(
    source: Source, groups: Sequence[Sequence[int]], keys: Sequence[int], fraction: float, earlier: np.ndarray
) -> np.ndarray:
    """Assigns each image in `groups` to train (0) or validation (1), and returns these sides as an array.

    Each group holds the rows of all copies of one picture, and `keys` has a random key for each group. An image keeps
    its side from `earlier`. In a large class, a new picture's side depends on its own key, so that no other picture can
    change it.

    A picture with several labels is assigned with its rarest class. That class takes as many validation pictures as it
    still lacks after the rarer classes have been assigned. Having no label counts as a class.
    """
    earlier_sides = earlier.tolist()
    pictures = [_describe(source, rows, key, earlier_sides) for rows, key in zip(groups, keys, strict=True)]
    counts = Counter(label for picture in pictures for label in picture.classes)
    rarest = {own: min((counts[label], label) for label in own) for own in {picture.classes for picture in pictures}}
    pictures.sort(key=lambda picture: (picture.side == UNDECIDED, rarest[picture.classes], picture.key))
    taken: Counter[int] = Counter()
    sides = [UNDECIDED] * len(earlier)
    for picture in pictures:
        count, label = rarest[picture.classes]
        if picture.side != UNDECIDED:
            is_wanted = picture.side == 1
        elif fraction * count < _ENOUGH_FOR_CHANCE:
            is_wanted = taken[label] < max(1, round(fraction * count))
        else:
            is_wanted = picture.key < fraction * _KEY_RANGE or not taken[label]
        is_taken = is_wanted and all(taken[own] + 1 < counts[own] for own in picture.classes)
        if is_taken:
            taken.update(picture.classes)
        for row in picture.rows:
            sides[row] = is_taken
    if not taken:
        if 0 in earlier_sides:
            raise InputError(
                "an earlier cut of this source put all these images in train. Add images, or draw a new cut with "
                "another --seed."
            )
        raise InputError("no class has a second, different image to spare for validation. Leave out --val_fraction.")
    return np.array(sides, np.int8)


def _describe(source: Source, rows: Sequence[int], key: int, earlier: Sequence[int]) -> _Picture:
    """Returns the classes of one picture, and its side if that is already decided.

    A picture must go to train if any copy of it was in train before, or if its copies have conflicting labels.
    """
    samples = source.splits[TRAIN]
    classes = tuple({label for row in rows for label in source.classes_of(samples[row])}) or (_NO_CLASS,)
    sides = {earlier[row] for row in rows}
    has_rival_labels = source.label_sets is None and len(classes) > 1
    return _Picture(rows, classes, key, 0 if has_rival_labels or 0 in sides else max(sides))
