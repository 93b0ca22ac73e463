"""Finds nearly equal thumbnails among millions, without comparing all pairs.

This is locality-sensitive hashing by random projections. In each of a few rounds, the thumbnails are sorted by their
cell in a random grid, and each thumbnail is compared with a fixed number of its neighbours in that order. The work per
image therefore stays the same however many images there are, and however alike they look.
"""

import hashlib

import numpy as np

# There is one round for each width. Narrow cells separate look-alikes, and wide cells keep a heavily changed copy
# together with its original.
_CELL_WIDTHS = (6, 12, 18, 24, 32, 32, 40, 40, 48, 48, 64, 64)
_AXES = 12  # the axes of a grid; each gives 4 bits of the sort key, and one extra, finer axis gives 16 bits
_NEIGHBOURS = 2  # the number of neighbours that are compared on either side
_BLOCK = 4096  # the number of rows processed at once, chosen to fit in the processor's cache


def near_pairs(thumbnails: np.ndarray, rows: np.ndarray, among: np.ndarray, tolerance: float) -> np.ndarray:
    """Returns pairs of different rows, one from `rows` and one from `among`, whose thumbnails are nearly equal.

    A pair's root mean square difference is within `tolerance`. The closest pairs come first. A row gets at most one
    partner per round.
    """
    pairs = []
    distances = []
    for number, width in enumerate(_CELL_WIDTHS):
        keys = _keys(thumbnails, number, width)
        queries, references = (own[np.argsort(keys[own], kind="stable")] for own in (rows, among))
        places = np.searchsorted(keys[references], keys[queries])
        for start in range(0, len(queries), _BLOCK):
            block = slice(start, start + _BLOCK)
            partners, distance = _closest(thumbnails, queries[block], references, places[block])
            is_near = distance <= tolerance**2 * thumbnails.shape[1]
            pairs.append(queries[block][is_near] * len(thumbnails) + partners[is_near])
            distances.append(distance[is_near])
    unique, firsts = np.unique(np.concatenate(pairs), return_index=True)
    closest_first = unique[np.argsort(np.concatenate(distances)[firsts], kind="stable")]
    return np.stack(np.divmod(closest_first, len(thumbnails)), axis=1)


def _keys(thumbnails: np.ndarray, number: int, width: int) -> np.ndarray:
    """Returns each thumbnail's sort key for round `number`.

    All sums are integers that float32 represents exactly, so every host computes the same keys.
    """
    length = thumbnails.shape[1]
    random = np.frombuffer(hashlib.shake_128(bytes([number])).digest((length + 1) * (_AXES + 1)), np.uint8)
    signs = (random[_AXES + 1 :] & 1).reshape(length, -1).astype(np.float32) * 2 - 1
    cell = width * round(length**0.5)
    offsets = random[:_AXES].astype(np.int32) * cell // 256
    keys = np.empty((len(thumbnails), 8), np.uint8)
    for start in range(0, len(thumbnails), _BLOCK):
        projected = (thumbnails[start : start + _BLOCK].astype(np.float32) @ signs).astype(np.int32)
        cells = ((projected[:, :_AXES] + offsets) // cell).astype(np.uint8) & 15
        block = keys[start : start + _BLOCK]
        block[:, :6] = cells[:, ::2] << 4 | cells[:, 1::2]
        block[:, 6:] = (projected[:, _AXES:] + 2**15).astype(">u2").view(np.uint8)
    return keys.view(">u8")[:, 0].astype(np.uint64)


def _closest(
    thumbnails: np.ndarray, queries: np.ndarray, references: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each query's closest reference among its neighbours in sorted order, and their squared distance."""
    around = references[(places[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)).clip(0, len(references) - 1)]
    differences = thumbnails.take(around, axis=0).astype(np.float32)
    differences -= thumbnails.take(queries, axis=0).astype(np.float32)[:, None]
    distances = np.einsum("ijk,ijk->ij", differences, differences)
    distances[around == queries[:, None]] = np.inf
    best = np.arange(len(queries)), distances.argmin(axis=1)
    return around[best], distances[best]
