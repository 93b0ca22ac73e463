"""Finds duplicate images, so that no picture is used for both training and validation."""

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

# The number of full comparisons that an image may fail, which bounds the work when all images look alike.
_MOST_MISSES = 2


class Pictures(NamedTuple):
    """The data that is used to compare images, indexed by each image's row."""

    digests: np.ndarray  # the digest of each image's file
    thumbnails: np.ndarray
    jpeg: Callable[[int], bytes]  # returns a row's JPEG at the largest size


def without_copies(
    samples: Sequence[Sample], pictures: Pictures, train: np.ndarray, validation: np.ndarray
) -> tuple[np.ndarray, list[LeftOut]]:
    """Returns the training rows that duplicate no validation image, and a LeftOut entry for each other row."""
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
        say(f"Leaving out {len(originals):,} of {len(train):,} images to train on: they are copies of validation ones.")
    entries = [
        LeftOut(samples[row].name, 1, f"a copy of the validation image {samples[original].name}")
        for row, original in sorted(originals.items())
    ]
    return train[~np.isin(train, list(originals))], entries


def group_copies(pictures: Pictures, rows: np.ndarray) -> list[list[int]]:
    """Groups the rows that show the same picture, keeping their order. A copy of a copy joins the same group."""
    _, firsts, inverse = np.unique(pictures.digests[rows], return_index=True, return_inverse=True)
    distinct = rows[firsts]
    parents: dict[int, int] = {}

    def root(row: int) -> int:
        while (parent := parents.get(row, row)) != row:
            parents[row] = parents.get(parent, parent)  # union-find with path halving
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
