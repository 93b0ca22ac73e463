"""The random choices of `prepare`: the order of the records, and which images are cut for validation."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvdtrain.datasets.shards.names import TRAIN
from hvdtrain.datasets.sources.source import Sample, Source
from hvdtrain.errors import InputError

UNDECIDED = -1  # as a side, where 0 is train and 1 is validation
_KEY_RANGE = 2**64
_NO_CLASS = -1
# A class whose share is fewer pictures gets exactly that share, since chance might leave it none or twice as many.
_ENOUGH_FOR_CHANCE = 10


class _Picture(NamedTuple):
    rows: Sequence[int]
    classes: tuple[int, ...]
    key: int
    side: int  # where it is settled beforehand


def random_key(*words: object) -> int:
    """A random number that depends on these words alone, not on the order of a listing or on a library."""
    text = " ".join(map(str, words)).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def shuffle(samples: Sequence[Sample], rows: np.ndarray, seed: int) -> np.ndarray:
    keys = [random_key("order", seed, samples[row].label, samples[row].name) for row in rows.tolist()]
    return rows[np.argsort(np.array(keys, np.uint64), kind="stable")]


def usual_validation_share(source: Source) -> float:
    """A fifth of a small set. Of a large one, enough to score it to about a point, and each class roughly."""
    return min(0.2, max(2000, 10 * len(source.class_names)) / len(source.splits[TRAIN]))


def cut_validation(
    source: Source, groups: Sequence[Sequence[int]], keys: Sequence[int], fraction: float, earlier: np.ndarray
) -> np.ndarray:
    """The side of each image in `groups`, which holds the rows of each picture. `keys` has a random key for each.

    An image stays on its `earlier` side. In a large class, a new picture's own key decides, so that no other picture
    can move it.

    A picture with several labels goes with its rarest class, which takes what the rarer classes have left it short of.
    Having no label counts as a class.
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
    """A picture that was trained on in any copy, or that has two rival labels, is of no use for validation."""
    samples = source.splits[TRAIN]
    classes = tuple({label for row in rows for label in source.classes_of(samples[row])}) or (_NO_CLASS,)
    sides = {earlier[row] for row in rows}
    has_rival_labels = source.label_sets is None and len(classes) > 1
    return _Picture(rows, classes, key, 0 if has_rival_labels or 0 in sides else max(sides))
