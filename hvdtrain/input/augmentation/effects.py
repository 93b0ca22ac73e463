"""The augmentations that follow the crop ("effects"): their order, and which random numbers each one uses."""

import itertools
import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.input.augmentation import operations as op
from hvdtrain.input.augmentation.erasing import ERASING_DRAWS, erased
from hvdtrain.input.augmentation.randaugment import DRAWS_A_LAYER, drawn_operations
from hvdtrain.strategy import user_code
from hvdtrain.strategy.table import Phase

_FIXED_DRAWS = 6

Each = TypeVar("Each")


class Draws(NamedTuple, Generic[Each]):
    """An image's random numbers, grouped by the effect that uses them.

    Add a new effect's field at the end, so that existing runs still get the same pixels."""

    fixed: Each  # for shear, zoom and colour jitter
    randaugment: Each
    three_augment: Each
    erasing: Each
    user: Each


class UserAugmentation:
    """Wraps the user's augmentation function, `f(image, rng)`. It is pickled and sent to the worker processes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._function = user_code.load(name, "augment")

    def __call__(self, image: np.ndarray, seed: int) -> np.ndarray:
        with user_code.blaming("augment", self._name):
            result = self._function(image, np.random.Generator(np.random.PCG64(seed)))
        if not isinstance(result, np.ndarray) or (result.shape, result.dtype) != (image.shape, image.dtype):
            found = (
                f"{result.dtype} of shape {result.shape}" if isinstance(result, np.ndarray) else type(result).__name__
            )
            raise InputError(f"augment {self._name}: returned {found}. It should return uint8 of shape {image.shape}.")
        return result


def _draw_counts(phase: Phase) -> Draws[int]:
    return Draws(
        _FIXED_DRAWS,
        DRAWS_A_LAYER * phase.randaugment.layers if phase.randaugment else 0,
        2 if phase.three_augment else 0,
        ERASING_DRAWS if phase.random_erasing else 0,
        1 if phase.augment else 0,
    )


def effect_draws(phase: Phase) -> int:
    """Returns how many uniform random numbers `apply_effects` needs for an image, or 0 if the phase has no effects."""
    return sum(_draw_counts(phase)) if phase.has_effects else 0


def by_purpose(phase: Phase, draws: np.ndarray) -> Draws[list[Any]]:
    """Splits random numbers among the effects. `draws` holds one image's numbers, or a row for each image."""
    edges = itertools.pairwise(itertools.accumulate(_draw_counts(phase), initial=0))
    return Draws(*(draws[..., start:end].tolist() for start, end in edges))


def needs_host(phase: Phase, device_augments: bool) -> bool:
    """Whether any effect must run on the host. A device can take over the last two, RandAugment and erasing."""
    if device_augments:
        return any((phase.shear, phase.zoom, phase.three_augment, phase.color_jitter, phase.augment))
    return phase.has_effects


def apply_effects(
    phase: Phase,
    image: np.ndarray,
    draws: np.ndarray,
    device_augments: bool = False,
    augment: UserAugmentation | None = None,
) -> np.ndarray:
    """Returns the image with the phase's augmentations. `augment` is the function that `phase.augment` names."""
    numbers = by_purpose(phase, draws)
    if augment:
        image = augment(image, int(numbers.user[0] * 2**53))
    shear, zoom_x, zoom_y, *jitters = (2 * it - 1 for it in numbers.fixed)
    if phase.shear or phase.zoom:
        slant = math.tan(math.radians(phase.shear * shear))
        image = op.affine(image, a=1 + phase.zoom * zoom_x, b=slant, e=1 + phase.zoom * zoom_y)
    if phase.three_augment:
        image = _three_augment(image, *numbers.three_augment)
    if phase.color_jitter:
        for enhance, jitter in zip((op.brightness, op.contrast, op.saturation), jitters, strict=True):
            image = enhance(image, 1 + phase.color_jitter * jitter)
    if device_augments:
        return image
    if phase.randaugment:
        for operation, strength in drawn_operations(phase.randaugment, numbers.randaugment):
            image = operation(image, strength)
    if phase.random_erasing:
        image = erased(image, phase.random_erasing, numbers.erasing)
    return image


def _three_augment(image: np.ndarray, choice: float, blurring: float) -> np.ndarray:
    """Applies 3-Augment from DeiT III (Touvron et al. 2022): the image is made grey, solarised or blurred."""
    if choice < 1 / 3:
        return op.saturation(image, 0)
    return op.solarize(image, 128) if choice < 2 / 3 else op.blur(image, 0.1 + 1.9 * blurring)
