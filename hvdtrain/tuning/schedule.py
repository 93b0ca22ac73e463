"""Converts stages and a step count into a table's phases. Every phase gets at least one step, even with few images."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

_FIRST_RATE = 0.1  # the warm-up starts at this share of the peak learning rate


class Stage(NamedTuple):
    size: int
    share: float = 1  # this stage's share of the run's steps
    frozen: bool = False


class Span(NamedTuple):
    """One phase, with its start and end in steps."""

    stage: Stage
    start: int
    end: int
    rates: tuple[float, float]


def spans_of(stages: Sequence[Stage], steps: int, rate: float, head_rate: float, warm_up: float) -> list[Span]:
    """Divides the steps into phases, each with its first and last learning rate.

    The learning rate rises during the first `warm_up` share of the steps that train the whole model. It then falls
    linearly to zero, regardless of changes in image size. A frozen stage comes first, and has its own falling rate."""
    total = math.fsum(stage.share for stage in stages)
    lengths = [max(1, round(steps * stage.share / total)) for stage in stages]
    ends = list(itertools.accumulate(lengths))
    first = ends[0] if stages[0].frozen else 0
    peak = first + math.floor(warm_up * (ends[-1] - first))

    def rate_at(step: int) -> float:
        if step < peak:
            return rate * (_FIRST_RATE + (1 - _FIRST_RATE) * (step - first) / (peak - first))
        return rate * (ends[-1] - step) / (ends[-1] - peak)

    spans = []
    for stage, end, length in zip(stages, ends, lengths, strict=True):
        if stage.frozen:
            spans.append(Span(stage, 0, end, (head_rate, 0)))
            continue
        edges = [end - length, *([peak] if end - length < peak < end else []), end]
        spans += [Span(stage, a, b, (rate_at(a), rate_at(b))) for a, b in itertools.pairwise(edges)]
    return spans


def phases_of(spans: Sequence[Span], images: int, global_batch: int) -> list[dict[str, Any]]:
    """Converts spans in steps to phases in epochs.

    Each phase ends at the epoch with the fewest decimals that gives it the wanted number of steps to within 1%."""
    a_pass = images // global_batch
    phases = []
    start = 0.0
    position = 0

    def steps_between(first: int, last: int) -> int:
        (epoch, offset) = divmod(first, images)
        (last_epoch, last_offset) = divmod(last, images)
        if epoch == last_epoch:
            return (last - first) // global_batch
        return (images - offset) // global_batch + (last_epoch - epoch - 1) * a_pass + last_offset // global_batch

    for span in spans:
        steps = span.end - span.start
        (epoch, offset) = divmod(position, images)
        left = (images - offset) // global_batch
        passes, rest = divmod(steps - left, a_pass)
        exact = position + steps * global_batch if steps < left else (epoch + 1 + passes) * images + rest * global_batch
        for scale in (10**digits for digits in itertools.count()):
            numerator = -(-exact * scale // images)
            if steps_between(position, numerator * images // scale) <= 1.01 * steps:
                break
        end = numerator / scale
        position = numerator * images // scale
        phases.append({"epoch": [start, end], "lr": [significant(rate, 3) for rate in span.rates]})
        start = end
    return phases


def significant(number: float, digits: int = 2) -> float:
    return float(f"{number:.{digits}g}")
