"""Accounts for every second of a run, across failures and restarts. Goodput is the share that trained the model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hvdtrain.terminal import duration

PARTS = {
    "train": "training",
    "start": "starting",
    "compile": "compiling",
    "input": "waiting for input",
    "save": "saving",
    "eval": "evaluating",
    "redone": "steps done again",
    "down": "downtime",
    "other": "logging and the rest",
}

Accounts = dict[str, Any]  # the `goodput` of summary.json


class Goodput:
    """A stopwatch that always runs for exactly one part, so that the parts add up to the wall time."""

    def __init__(self, seconds_so_far: float = 0) -> None:
        self._parts = dict.fromkeys(PARTS, 0.0)
        self._interruptions = 0
        self._steps_redone = 0
        self._part = "start"
        self._since = time.monotonic() - seconds_so_far
        self._last_step = 0.0  # its seconds

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Whatever happens during downtime, such as compiling again, is downtime too."""
        outer = self._part
        if outer == "down":
            yield
            return
        self._switch(part)
        yield  # after an error, the part stays set for `interrupt`
        seconds = self._switch(outer)
        self._last_step = seconds if part == "train" else self._last_step

    def begin_training(self) -> None:
        self._switch("other")

    def interrupt(self) -> None:
        """Starts a downtime. It includes the unfinished work, of which a step will be done again."""
        was_stepping = self._part == "train"
        self._part = "down"
        if was_stepping:
            redone = min(self._switch("down"), self._last_step)
            self._parts["down"] -= redone
            self._parts["redone"] += redone
            self._steps_redone += 1

    def count_interruption(self) -> None:
        self._interruptions += 1

    def resume(self, earlier: Accounts, last_seen: float | None, steps_redone: int) -> None:
        """Adds the accounts of the earlier starts.

        `last_seen` is the last time at which a job that did not end cleanly was alive. The pause after a clean end does
        not count."""
        if last_seen is not None:
            self._switch("down")
            this_start = sum(self._parts.values())
            gap = max(0, time.time() - this_start - earlier["time"])
            redone = min(max(0, last_seen - earlier["time"]), gap) if steps_redone else 0
            self._parts = dict.fromkeys(PARTS, 0.0) | {"redone": redone, "down": gap - redone + this_start}
        self._parts = {part: seconds + earlier["parts"].get(part, 0) for part, seconds in self._parts.items()}
        self._interruptions = earlier["interruptions"] + (last_seen is not None)
        self._steps_redone = earlier["steps_redone"] + steps_redone

    def adopt(self, accounts: Accounts, as_of: float) -> None:
        """Takes over another rank's accounts, which were read at about the time `as_of` of the monotonic clock."""
        self._parts = dict(accounts["parts"])
        self._interruptions = accounts["interruptions"]
        self._steps_redone = accounts["steps_redone"]
        self._part = "down"
        self._since = as_of

    def reading(self) -> Accounts:
        parts = dict(self._parts)
        parts[self._part] += time.monotonic() - self._since
        return _accounts(parts, self._interruptions, self._steps_redone)

    def _switch(self, part: str) -> float:
        now = time.monotonic()
        seconds = now - self._since
        self._parts[self._part] += seconds
        self._part = part
        self._since = now
        return seconds


def accounts_of_clock(clock: dict[str, float]) -> Accounts:
    """Returns the accounts of a run whose checkpoint has only a clock."""
    known = {part: clock.get(part, 0.0) for part in PARTS}
    return _accounts(known | {"other": max(0, clock.get("total", 0) - sum(known.values()))}, 0, 0)


def describe_goodput(accounts: Accounts, price: float | None = None) -> str:
    words = f"Goodput {accounts['fraction']:.1%} of {describe_time(accounts['seconds'], price)}"
    if not accounts["interruptions"]:
        return f"{words}."
    return (
        f"{words}; {accounts['interruptions']} interruption(s) and {accounts['steps_redone']} step(s) done again "
        f"cost {describe_time(accounts['seconds_lost'], price)}."
    )


def describe_time(seconds: float, price: float | None) -> str:
    """`price` is for an hour of the whole job, in any currency."""
    return duration(seconds) + ("" if price is None else f" ({seconds / 3600 * price:,.2f})")


def describe_slow_rank(slow: dict[str, Any]) -> str:
    return f"Rank {slow['rank']} on {slow['host']} takes {slow['slowdown']:.1f} times as long as the others, who wait."


def _accounts(parts: dict[str, float], interruptions: int, steps_redone: int) -> Accounts:
    seconds = sum(parts.values())
    return {
        "fraction": parts["train"] / seconds if seconds else 0.0,
        "interruptions": interruptions,
        "steps_redone": steps_redone,
        "seconds_lost": parts["redone"] + parts["down"],
        "seconds": seconds,
        "parts": parts,
        "time": time.time(),
    }
