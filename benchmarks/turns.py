"""Times programs in turns. All start once; then one runs while the others are suspended, round after round.

A contestant is any program that prints a line containing `steps@` after each step. It may end the line with
`cpu@` and the CPU seconds that its own process has used.
"""

import os
import statistics
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import psutil


@dataclass
class Contestant:
    name: str
    command: list
    images_a_step: int
    steps_a_turn: int
    env: dict = field(default_factory=dict)
    also_pids: tuple = ()  # roots of other process trees that belong to it
    rates: list = field(default_factory=list)
    own_microseconds: list = field(default_factory=list)  # an image

    def start(self):
        self._said = []
        self._process = subprocess.Popen(
            list(map(str, self.command)),
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._wait_for_steps(3)
        self._each(psutil.Process.suspend)

    def take_turn(self):
        self._each(psutil.Process.resume)
        self._wait_for_steps(1 + self.steps_a_turn // 5)  # the step that was cut in two, and what was prefetched
        started = time.perf_counter()
        first_line = self._said[-1]
        self._wait_for_steps(self.steps_a_turn)
        images = self.images_a_step * self.steps_a_turn
        self.rates.append(images / (time.perf_counter() - started))
        if "cpu@" in first_line:
            before, after = (float(line.split("cpu@")[1]) for line in (first_line, self._said[-1]))
            self.own_microseconds.append(1e6 * (after - before) / images)
        self._each(psutil.Process.suspend)

    def end(self):
        self._each(psutil.Process.kill)
        self._process.communicate()

    def _wait_for_steps(self, count):
        for line in self._process.stdout:
            self._said = [*self._said[-30:], line]
            count -= "steps@" in line
            if count == 0:
                return
        raise RuntimeError(f"{self.name} ended early:\n{''.join(self._said)}")

    def _each(self, action):
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            others = [child for pid in self.also_pids for child in psutil.Process(pid).children(recursive=True)]
            for process in [*root.children(recursive=True), *others, root]:
                with suppress(psutil.NoSuchProcess):
                    action(process)


def race(contestants, rounds):
    """Returns each contestant's images a second in each round."""
    with ExitStack() as running:
        for contestant in contestants:
            running.callback(contestant.end)
            contestant.start()
        for _ in range(rounds):
            for contestant in contestants:
                contestant.take_turn()
    return {contestant.name: contestant.rates for contestant in contestants}


def spread(values, digits=1):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def row(measure, against, ours, theirs, target):
    """The ratio is taken within each round, so that a drift in the machine's speed cancels."""
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    digits = 0 if max(ours) > 200 else 1 if max(ours) > 5 else 2
    figures = [spread(ours, digits), spread(theirs, digits), spread(ratios, 2)]
    print("| " + " | ".join([measure, against, *figures, target]) + " |", flush=True)
