"""Searches for the best peak learning rate."""

import math
from collections.abc import Callable

from hvdtrain.tuning.schedule import significant

_OCTAVES = 4  # how many doublings to search on either side of the usual learning rate
_DIVERGED = 1e3
_TRUSTED_SHARE = 0.06  # a trial with at least this share of the run's steps is fully trusted


def search_rate(loss_at: Callable[[float], float | None], usual: float, trials: int) -> dict[float, float | None]:
    """Searches with Brent's method on the learning rate's logarithm, and returns the loss at each rate tried.

    The search is deterministic, so the same losses lead to the same trials."""
    from scipy.optimize import minimize_scalar

    losses: dict[float, float | None] = {}

    def objective(octaves: float) -> float:
        rate = significant(usual * 2**octaves)
        loss = losses[rate] = loss_at(rate)
        # After a divergence, steer the search to lower rates.
        return _DIVERGED + octaves if loss is None else min(loss, _DIVERGED + octaves)

    minimize_scalar(objective, bounds=(-_OCTAVES, _OCTAVES), options={"maxiter": trials, "xatol": 0.4})
    return losses


def choose_rate(losses: dict[float, float | None], usual: float, share_of_run: float) -> float:
    """Returns a learning rate between the best trial's and the usual one.

    Shorter trials predict the full run less well, so the result then stays closer to the usual learning rate."""
    finite = {rate: loss for rate, loss in losses.items() if loss is not None}
    trust = min(1, math.sqrt(share_of_run / _TRUSTED_SHARE))
    rate = usual * (min(finite, key=finite.__getitem__) / usual) ** trust if finite else usual
    return significant(min([rate, *(diverged / 3 for diverged in losses.keys() - finite.keys())]))
