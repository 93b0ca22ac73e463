"""The random choices of mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019). The training step applies them."""

import math
from typing import NamedTuple

import numpy as np

from hvdtrain.input.randomness import uniforms
from hvdtrain.strategy.table import Phase

_BETA_ATTEMPTS = 2048  # at the largest allowed alpha, one in 70 succeeds


class Mix(NamedTuple):
    """How a micro-batch is mixed. The defaults leave it unchanged.

    Each sample is paired with the one at the same position in the reversed micro-batch. The pixels inside the box come
    from that partner."""

    mixup_lambda: float = 1  # the share of the target that is the sample's own label
    pixel_lambda: float = 1  # the share of each pixel outside the box that comes from the sample itself
    top: float = 0
    left: float = 0
    bottom: float = 0
    right: float = 0


def draw_mix(phase: Phase, mix_key: np.uint64) -> Mix:
    if not (phase.mixup or phase.cutmix):
        return Mix()
    draws = uniforms(mix_key, np.zeros(1), 3 + 2 * _BETA_ATTEMPTS)[0]
    if phase.mixup and (not phase.cutmix or draws[0] < 0.5):
        share = _beta(phase.mixup, draws[3:])
        return Mix(share, share)
    size = np.array(phase.image_size)
    centre = draws[1:3] * size
    reach = size * math.sqrt(1 - _beta(phase.cutmix, draws[3:])) / 2
    first, last = np.clip([centre - reach, centre + reach], 0, size).round()
    return Mix(1 - (last - first).prod() / size.prod(), 1, *first, *last)


def _beta(alpha: float, draws: np.ndarray) -> float:
    """Returns a sample of Beta(alpha, alpha) by Jöhnk's method, in logarithms so that a small alpha cannot
    underflow."""
    x, y = np.log(draws.reshape(2, -1)) / alpha
    total = np.logaddexp(x, y)
    accepted = np.argmax(total <= 0)
    return math.exp(x[accepted] - total[accepted])
