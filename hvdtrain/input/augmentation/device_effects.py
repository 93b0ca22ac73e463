"""Runs RandAugment and random erasing on the device.

The host still makes the random choices, and sends them with each batch as arrays, which are called orders here."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from hvdtrain.compiling import compiled
from hvdtrain.input.augmentation.device_operations import MOST_ARGUMENTS, HostFunction, erase, operate
from hvdtrain.input.augmentation.effects import by_purpose, effect_draws
from hvdtrain.input.augmentation.erasing import ERASING_DRAWS, drawn_erasure, erased
from hvdtrain.input.augmentation.randaugment import INCREASING, ORIGINAL, Operation, drawn_operations
from hvdtrain.strategy.table import Phase

_SETS = {False: ORIGINAL, True: INCREASING}  # by `increasing`
_FUNCTIONS = {key: list(dict.fromkeys(it.function for it in named.values())) for key, named in _SETS.items()}
_NO_OPERATION = (-1, *[0] * MOST_ARGUMENTS)
_NO_ERASURE = (0, 0, 0, 0, 0)
_TRIAL_SIZE = (40, 48)
_TOLERATED_LEVELS = 2


def orders(phase: Phase, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a batch's RandAugment operations, by image and layer, and its random erasures.

    Each of the two arrays is empty if the phase does not use that augmentation."""
    numbers = by_purpose(phase, draws)
    operations = []
    erasures = []
    if settings := phase.randaugment:
        for own in numbers.randaugment:
            drawn = [_order(settings.increasing, *it, phase.image_size) for it in drawn_operations(settings, own)]
            operations.append(drawn + [_NO_OPERATION] * (settings.layers - len(drawn)))
    if phase.random_erasing:
        erasures = [drawn_erasure(*phase.image_size, phase.random_erasing, it) or _NO_ERASURE for it in numbers.erasing]
    return np.array(operations, np.float32), np.array(erasures, np.uint64).view(np.int64)


def apply(phase: Phase, images: tf.Tensor, operations: tf.Tensor, erasures: tf.Tensor) -> tf.Tensor:
    if not (phase.randaugment or phase.random_erasing):
        return images
    return _program(_is_increasing(phase))(images, operations, erasures)


def warm_up(phase: Phase, count: int) -> None:
    """Compiles the phase's program for a batch of `count` images."""
    any_orders = orders(phase, np.full((count, effect_draws(phase)), 0.5))
    apply(phase, tf.zeros((count, *phase.image_size, 3), tf.uint8), *map(tf.constant, any_orders))


def disagreement(phases: Sequence[Phase]) -> str | None:
    """Compares the device with the host on every operation that the phases may use.

    Returns a description of what went wrong, or None if they agree."""
    try:
        wrong = [name for increasing in set(map(_is_increasing, phases)) for name in _wrong_operations(increasing)]
    except tf.errors.OpError as error:
        return f"that failed: {error.message.splitlines()[0]}"
    return f"these gave other pixels: {', '.join(dict.fromkeys(wrong))}" if wrong else None


def _is_increasing(phase: Phase) -> bool:
    return bool(phase.randaugment and phase.randaugment.increasing)


def _order(increasing: bool, operation: Operation, strength: float, size: tuple[int, int]) -> tuple[float, ...]:
    """Encodes an operation as a row of fixed length: the index of its function, then its arguments."""
    row = (_FUNCTIONS[increasing].index(operation.function), *operation.arguments(strength, *size))
    return row + _NO_OPERATION[len(row) :]


@functools.cache
def _program(increasing: bool) -> Callable[..., tf.Tensor]:
    return compiled(functools.partial(_augment, _FUNCTIONS[increasing]), "augment")


def _augment(functions: list[HostFunction], images: tf.Tensor, operations: tf.Tensor, erasures: tf.Tensor) -> tf.Tensor:
    for layer in tf.unstack(operations, axis=1) if operations.shape[0] else []:
        # The barrier stops XLA from fusing two layers, which would compute each pixel of the first a dozen times.
        (images,) = xla.optimization_barrier(operate(functions, images, layer))
    return erase(images, erasures) if erasures.shape[0] else images


def _wrong_operations(increasing: bool) -> list[str]:
    """Returns the names of the operations whose result on the device differs from the host's.

    It applies only one layer, since a second could turn a difference of one pixel level into a large one."""
    y, x, channel = np.indices((*_TRIAL_SIZE, 3))
    image = (125 + 45 * np.sin(x / 3 + channel) + 45 * np.cos(y / 4 - 2 * channel)).astype(np.uint8)
    draws = np.linspace(0.2, 0.8, ERASING_DRAWS).tolist()
    cases = list(itertools.product(_SETS[increasing].items(), (0.7, -0.4)))
    expected = np.array([erased(operation(image, strength), 1, draws) for (_, operation), strength in cases])
    operations = [[_order(increasing, operation, strength, _TRIAL_SIZE)] for (_, operation), strength in cases]
    erasures = np.array([drawn_erasure(*_TRIAL_SIZE, 1, draws)] * len(cases), np.uint64).view(np.int64)
    arguments = (np.broadcast_to(image, expected.shape), np.array(operations, np.float32), erasures)
    result = _program(increasing)(*map(tf.constant, arguments)).numpy()
    errors = np.abs(result.astype(int) - expected).max(axis=(1, 2, 3))
    return [name for ((name, _), _), error in zip(cases, errors, strict=True) if error > _TOLERATED_LEVELS]
