"""Random numbers as pure functions of a key and a position.

Only 64-bit integer arithmetic is used, so no library upgrade can change a run's samples.
"""

from enum import IntEnum
from typing import Any

import numpy as np

ORDER_VERSION = 1

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MIX_ROUNDS = ((0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31))
_ALL_BITS = 2**64 - 1
_FEISTEL_ROUNDS = 8


class Stream(IntEnum):
    """The purposes that random numbers are drawn for. Each has its own independent stream.

    Do not change the values: that would change the samples of existing runs."""

    ORDER = 1
    CROP = 2
    EFFECTS = 3
    MIX = 4
    MODEL = 5
    SYNTHETIC = 6
    FLIP_VERTICAL = 7
    WITHIN_CLASS = 8
    FIRST_FLIP = 9
    TEACHER_CROP = 10


def _mix(values: Any) -> Any:
    """Applies SplitMix64's output function to an integer or an array. It works in place where it can, for speed."""
    values = values ^ (values >> 30)
    for factor, shift in MIX_ROUNDS:
        values *= factor
        if isinstance(values, int):  # arrays wrap by themselves
            values &= _ALL_BITS
        values ^= values >> shift
    return values


def key(*parts: int) -> np.uint64:
    """Hashes integers, such as a seed, a stream and an epoch, into one random key."""
    state = 0  # Python's integers, which for one number are many times quicker than NumPy's
    for part in parts:
        state = _mix((state + int(part) + int(GOLDEN)) & _ALL_BITS)
    return np.uint64(state)


def uniforms(stream_key: np.uint64, positions: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` uniform random numbers strictly between 0 and 1 for each position."""
    starts = _mix(stream_key + positions.astype(np.uint64) * GOLDEN)
    bits = _mix(starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * GOLDEN)
    return ((bits >> np.uint64(12)) + 0.5) / 2.0**52


def random_bytes(stream_key: np.uint64, count: int) -> np.ndarray:
    words = _mix(stream_key + np.arange(-(-count // 8), dtype=np.uint64) * GOLDEN)
    return words.astype("<u8", copy=False).view(np.uint8)[:count]


def shuffled(seed: int, epoch: int, positions: np.ndarray, total: int) -> np.ndarray:
    """Returns the values at `positions` in the epoch's permutation of `range(total)`, without building all of it.

    A Feistel network permutes the numbers below the next even power of two. A result that is out of range goes through
    the network again (cycle walking)."""
    half = np.uint64(max(((total - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = _mix(key(seed, Stream.ORDER, epoch) + np.arange(_FEISTEL_ROUNDS, dtype=np.uint64) * GOLDEN)
    result = positions.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        left = result[pending] >> half
        right = result[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right + round_key) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= total]
    return result.astype(np.int64)
