"""Finds the images that show one picture, so that no picture is both trained on and scored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hvdtrain.datasets.left_out import LeftOut
from hvdtrain.datasets.prepare.likeness import THUMBNAIL_TOLERANCE, is_blank, show_the_same
from hvdtrain.datasets.prepare.neighbours import near_pairs
from hvdtrain.datasets.sources.source import Sample
from hvdtrain.errors import InputError
from hvdtrain.terminal import Progress, say

_MOST_MISSES = 2  # full comparisons that an image may fail, which bounds the work where all images look alike


class Pictures(NamedTuple):
    """What is known of each image, by its row."""

    digests: np.ndarray  # of its file
    thumbnails: np.ndarray
    jpeg: Callable[[int], bytes]  # at the largest size


def without_copies(
    samples: Sequence[Sample], pictures: Pictures, train: np.ndarray, validation: np.ndarray
) -> tuple[np.ndarray, list[LeftOut]]:
    """The training rows that show no validation picture, and an entry for each that does."""
    digests = pictures.digests
    held = dict(zip(digests[validation].tolist(), validation.tolist(), strict=True))
    has_same_bytes = np.isin(digests[train], digests[validation])
    originals = {row: held[int(digests[row])] for row in train[has_same_bytes].tolist()}
    originals = {row: original for row, original in originals.items() if not is_blank(pictures.jpeg(row))}
    for row, original in _matches(pictures, train[~has_same_bytes], validation, lambda row, _: row in originals):
        originals[row] = original
    if len(originals) == len(train):
        row, original = next(iter(originals.items()))
        raise InputError(
            f"every training image is a copy of a validation image, as {samples[row].file} is of "
            f"{samples[original].file}. Give one split alone, with --train and --val_fraction."
        )
    if originals:
        say(f"Leaving out {len(originals):,} of {len(train):,} training images, which are copies of validation images.")
    entries = [
        LeftOut(samples[row].name, 1, f"a copy of the validation image {samples[original].name}")
        for row, original in sorted(originals.items())
    ]
    return train[~np.isin(train, list(originals))], entries


def group_copies(pictures: Pictures, rows: np.ndarray) -> list[list[int]]:
    """The rows of each picture, in the order given. A copy of a copy belongs with both."""
    _, firsts, inverse = np.unique(pictures.digests[rows], return_index=True, return_inverse=True)
    distinct = rows[firsts]
    parents: dict[int, int] = {}

    def root(row: int) -> int:
        while (parent := parents.get(row, row)) != row:
            parents[row] = parents.get(parent, parent)  # halves the path
            row = parents[row]
        return row

    for row, other in _matches(pictures, distinct, distinct, lambda row, other: root(row) == root(other)):
        parents[root(row)] = root(other)
    groups = defaultdict(list)
    for row, same_bytes in zip(rows.tolist(), distinct[inverse].tolist(), strict=True):
        groups[root(same_bytes)].append(row)
    return list(groups.values())


def _matches(
    pictures: Pictures, rows: np.ndarray, among: np.ndarray, is_settled: Callable[[int, int], bool]
) -> Iterator[tuple[int, int]]:
    if not len(rows):
        return
    pairs = near_pairs(pictures.thumbnails, rows, among, THUMBNAIL_TOLERANCE)
    misses: Counter[int] = Counter()
    with Progress("Comparing look-alikes", len(pairs)) as progress:
        for row, other in map(np.ndarray.tolist, pairs):
            if misses[row] < _MOST_MISSES and not is_settled(row, other):
                if show_the_same(pictures.jpeg(row), pictures.jpeg(other)):
                    yield row, other
                else:
                    misses[row] += 1
            progress.advance()
