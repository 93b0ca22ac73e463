"""RandAugment (Cubuk et al. 2020): the paper's operations, and the "increasing" ones of timm."""

import math
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from hvdtrain.input.augmentation import operations as op
from hvdtrain.strategy.table import RandAugment

DRAWS_A_LAYER = 4

_NORMAL = NormalDist()
affine_on_mean = partial(op.affine, fill=op.IMAGENET_MEAN)


class Operation(NamedTuple):
    """An image function, and a rule that computes its arguments from a strength and the image's height and width.

    The two are kept apart so that a device can run its own version of the function. A strength is signed, and is 1 or
    -1 at the highest magnitude."""

    function: Callable[..., np.ndarray]
    arguments: Callable[[float, int, int], tuple[float, ...]] = lambda *_: ()

    def __call__(self, image: np.ndarray, strength: float) -> np.ndarray:
        return self.function(image, *self.arguments(strength, image.shape[0], image.shape[1]))


def _factor(strength: float, *_: int) -> tuple[float]:
    return (1 + 0.9 * strength,)


def _rotation(strength: float, *_: int) -> tuple[float, ...]:
    angle = math.radians(30 * strength)
    return math.cos(angle), -math.sin(angle), 0, math.sin(angle), math.cos(angle), 0


_IN_BOTH = {
    "color": Operation(op.saturation, _factor),
    "contrast": Operation(op.contrast, _factor),
    "brightness": Operation(op.brightness, _factor),
    "sharpness": Operation(op.sharpness, _factor),
}
# Do not reorder either set: that would change the pixels of existing runs. The ranges are AutoAugment's for ImageNet.
ORIGINAL = {
    "identity": Operation(np.asarray),
    "autocontrast": Operation(op.autocontrast),
    "equalize": Operation(op.equalize),
    "rotate": Operation(op.affine, _rotation),
    "solarize": Operation(op.solarize, lambda s, *_: (round(256 * (1 - abs(s))),)),
    "posterize": Operation(op.posterize, lambda s, *_: (round(4 * abs(s)),)),
    **_IN_BOTH,
    "shear_x": Operation(op.affine, lambda s, *_: (1, 0.3 * s, 0, 0, 1, 0)),
    "shear_y": Operation(op.affine, lambda s, *_: (1, 0, 0, 0.3 * s, 1, 0)),
    "translate_x": Operation(op.affine, lambda s, _, width: (1, 0, round(150 / 331 * width * s), 0, 1, 0)),
    "translate_y": Operation(op.affine, lambda s, height, _: (1, 0, 0, 0, 1, round(150 / 331 * height * s))),
}
INCREASING = {
    "autocontrast": ORIGINAL["autocontrast"],
    "equalize": ORIGINAL["equalize"],
    "invert": Operation(np.invert),
    "rotate": Operation(affine_on_mean, _rotation),
    "posterize": Operation(op.posterize, lambda s, *_: (4 + int(4 * abs(s)),)),
    "solarize": Operation(op.solarize, lambda s, *_: (256 - int(256 * abs(s)),)),
    "solarize_add": Operation(op.brighten_shadows, lambda s, *_: (int(110 * abs(s)),)),
    **_IN_BOTH,
    # These shears hold the top or the left edge still, not the centre.
    "shear_x": Operation(affine_on_mean, lambda s, height, _: (1, 0.3 * s, 0.15 * s * height, 0, 1, 0)),
    "shear_y": Operation(affine_on_mean, lambda s, _, width: (1, 0, 0, 0.3 * s, 1, 0.15 * s * width)),
    "translate_x": Operation(affine_on_mean, lambda s, _, width: (1, 0, 0.45 * s * width, 0, 1, 0)),
    "translate_y": Operation(affine_on_mean, lambda s, height, _: (1, 0, 0, 0, 1, 0.45 * s * height)),
}


def drawn_operations(settings: RandAugment, draws: list[float]) -> list[tuple[Operation, float]]:
    """Returns the operations to apply to one image, each with its strength.

    `draws` holds two random numbers for each layer that choose the operation and its sign. They are followed by two for
    each layer that decide whether it is applied, and the noise on its magnitude."""
    operations = list((INCREASING if settings.increasing else ORIGINAL).values())
    half = 2 * settings.layers
    drawn = []
    for at in range(0, half, 2):
        (choice, sign) = draws[at : at + 2]
        (chance, noise) = draws[half + at : half + at + 2]
        if chance < settings.probability:
            magnitude = settings.magnitude + settings.magnitude_std * _NORMAL.inv_cdf(noise)
            strength = min(max(magnitude / settings.highest_magnitude, 0), 1)
            drawn.append((operations[int(choice * len(operations))], strength if sign < 0.5 else -strength))
    return drawn
