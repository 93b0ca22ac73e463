"""The schedules that move a value from `a` to `b` as `t` goes from 0 to 1."""

import math
from collections.abc import Callable

SCHEDULES: dict[str, Callable[[float, float, float, float], float]] = {
    "constant": lambda a, b, t, power: a,
    "linear": lambda a, b, t, power: a + (b - a) * t,
    "exp": lambda a, b, t, power: a * (b / a) ** t,
    "cosine": lambda a, b, t, power: b + (a - b) * (1 + math.cos(math.pi * t)) / 2,
    "poly": lambda a, b, t, power: b + (a - b) * (1 - t) ** power,
}
