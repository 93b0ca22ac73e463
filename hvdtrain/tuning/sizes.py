"""Chooses the image sizes that a run trains at."""

import math
from collections.abc import Callable, Sequence

from hvdtrain.tuning.recipe import Recipe
from hvdtrain.tuning.schedule import Stage

_STAGES = ((0.5, 0.45), (0.7, 0.35), (1, 0.2))  # each stage's share of the final image size, and of the steps
_FASTNET_STAGES = ((0.5, 0.4), (0.7, 0.3), (1, 0.3))
_FASTNET_SIZES = (32, 48, 64, 96, 128, 160, 224)
_HEAD_SHARE = 0.25
_FEWEST_SAMPLES = 40_000
_FEWEST_FINETUNING_SAMPLES = 6_000


def ladder(recipe: Recipe) -> list[int]:
    """Returns the candidate image sizes. From scratch, small images are enlarged only as far as the model needs."""
    stride = recipe.stride
    if recipe.is_fastnet:
        return [size for size in _FASTNET_SIZES if size <= recipe.native_size]
    top = min(224, recipe.native_size if recipe.is_finetuning else max(recipe.data.side, 4 * stride))
    sizes = {cells * stride for cells in (2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32) if 12 <= cells * stride <= top}
    return sorted(sizes) or [top]


def stages_up_to(last: int, sizes: Sequence[int], recipe: Recipe) -> list[Stage]:
    """Returns the stages of a run whose final image size is `last`.

    Fine-tuning uses only that size, because pretrained weights have already learned what small images would teach."""
    if recipe.is_finetuning:
        rest = [Stage(last, 1 - _HEAD_SHARE)] if recipe.trains_backbone else []
        return [Stage(last, _HEAD_SHARE if rest else 1, frozen=True), *rest]
    shares: dict[int, float] = {}
    for fraction, share in _FASTNET_STAGES if recipe.is_fastnet else _STAGES:
        size = min(sizes, key=lambda size: (round(abs(math.log(size / (fraction * last))), 1), -size))
        if recipe.is_fastnet and size in shares:  # with no size between, the larger one repays its cost
            size = last
        shares[size] = shares.get(size, 0) + share
    return [Stage(size, share) for size, share in shares.items()]


def last_size(sizes: Sequence[int], recipe: Recipe, samples_at: Callable[[int], float]) -> int:
    """Returns the largest image size at which the run can still train on enough samples within its budget.

    More pixels help only after the model has learned what smaller images can show. The exception is a last feature map
    of up to five cells a side, where each extra cell helps so much that it pays off even within one epoch."""
    if recipe.is_fastnet:  # its size was chosen together with its widths
        return max((size for size in sizes if size <= recipe.native_size), default=sizes[0])

    def needed(size: int) -> float:
        cells = size / recipe.stride
        images = recipe.data.images
        if recipe.is_finetuning:
            return min(_FEWEST_FINETUNING_SAMPLES, 5 * images) * (cells / 4) ** 4
        return _FEWEST_SAMPLES * (cells / 5) ** 2 if cells <= 5 else max(images, 8000) * cells**2 / 3

    return max((size for size in sizes if samples_at(size) >= needed(size)), default=sizes[0])
