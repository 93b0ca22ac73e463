"""Tuned tables against written ones that are stretched to the same time: the rows of docs/performance.md.

Every job is one rank on a core of its own, and as many run at once as there are cores.
"""

import argparse
import json
import math
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from hvdtrain.strategy.loading import load_table

TABLES = Path(__file__).with_name("tables")
SEEDS = (1, 2, 3)
TIMEOUT = 3600


class Result(NamedTuple):
    top1: float
    seconds: float


class Contest:
    def __init__(self, data_dir, scratch, cores):
        self._data_dir = data_dir
        self._scratch = scratch
        self._cores = cores
        self._folder = min(path.name for path in data_dir.iterdir() if path.name.isdigit())

    def tuned(self, budget):
        """The flags of its run, and the seconds that tuning took."""
        table = self._scratch / f"tuned-{budget}.yaml"
        _, seconds = self._call("tune", "--budget", budget, "--out", table)
        print(table.read_text(), file=sys.stderr)
        return ["--strategy", table], seconds

    def written(self, size, precision, budgets):
        """For each budget, the flags of a run that fills it. It evaluates only at its end."""
        table = TABLES / ("fixed.yaml" if size else "progressive.yaml")
        flags = ["--strategy", table, "--precision", precision, f"--set=every_phase.data_dir='{self._folder}'"]
        flags += ["--set=eval.every_epochs=0", *([f"--set=every_phase.image_size={size}"] if size else [])]
        flags += ["--set=ranks=1", "--set=every_phase.batch_size=128"]  # the same batch, with no accumulation
        # One short run says what start-up and a step cost.
        short = 40_000 / self._call("plan", *flags)[0]["phases"][0]["train_images"]
        summary, seconds = self._train([*flags, "--num_epochs", short], f"trial-{size}")
        stepping = summary["clock"]["train"] + summary["clock"]["input"]
        return [[*flags, "--num_epochs", short * (budget - seconds + stepping) / stepping] for budget in budgets]

    def run(self, name, budget, flags, seed):
        summary, seconds = self._train([*flags, "--seed", seed], f"{name}-{budget}-{seed}")
        result = Result(summary["eval"]["top1"], seconds)
        print(f"{self._data_dir.name}, {budget} s, {name}, seed {seed}: {result}", file=sys.stderr, flush=True)
        return result

    def _train(self, flags, name):
        return self._call("train", *flags, "--log_dir", self._scratch / name)

    def _call(self, *words):
        core = self._cores.get()
        started = time.monotonic()
        command = ["taskset", "-c", core, sys.executable, "-m", "hvdtrain", *words, "--data_dir", self._data_dir]
        try:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            done = subprocess.run(
                [*map(str, command), "--json"], capture_output=True, text=True, env=environment, timeout=TIMEOUT
            )
        finally:
            self._cores.put(core)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(done.stdout), time.monotonic() - started


def seconds_to_reach(top1, shorter, longer):
    """On the line through two results, against the logarithm of time."""
    share = (top1 - shorter.top1) / (longer.top1 - shorter.top1)
    return math.exp(math.log(shorter.seconds) + share * math.log(longer.seconds / shorter.seconds))


def compare(contest, title, budgets, sizes, pool):
    tuned = list(pool.map(contest.tuned, budgets))
    precision = load_table(tuned[0][0][1]).precision or "fp32"
    names = {size: f"{size} px" for size in sizes} | {None: "progressive"}
    written = pool.map(lambda size: contest.written(size, precision, budgets), names)
    flags = {"tuned": [words for words, _ in tuned], **dict(zip(names.values(), written, strict=True))}
    jobs = {(name, budget): [] for budget in budgets for name in flags}
    for budget in reversed(budgets):
        for seed in SEEDS:
            for name in flags:
                words = flags[name][budgets.index(budget)]
                jobs[name, budget].append(pool.submit(contest.run, name, budget, words, seed))
    results = {key: [job.result() for job in runs] for key, runs in jobs.items()}
    means = {key: Result(*map(mean, zip(*runs, strict=True))) for key, runs in results.items()}
    fixed = [max(means[names[size], budget] for size in sizes) for budget in budgets]
    for budget, (_, tuning) in zip(budgets, tuned, strict=True):
        ours = means["tuned", budget]
        times = [result.seconds for result in results["tuned", budget]]
        best, name = max((means[name, budget], name) for name in names.values())
        cells = [title, f"{budget} s", f"{tuning:.0f} s", f"{min(times):.0f}-{max(times):.0f} s", f"{ours.top1:.1%}"]
        cells += [f"{best.top1:.1%} in {best.seconds:.0f} s ({name})"]
        cells += [f"{seconds_to_reach(ours.top1, *fixed) / ours.seconds:.2f}"]
        print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("data_dirs", type=Path, nargs="+", help="prepared sets of small images")
    parser.add_argument("--budgets", type=int, nargs=2, default=[60, 120], help="seconds")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 20, 24], help="of the fixed table")
    args = parser.parse_args()
    cores = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    print("| Data | Budget | Tuning | Tuned run | Its top-1 | The best written table | Sooner than a fixed size |")
    print("|---|---|---|---|---|---|---|")
    with ThreadPoolExecutor(cores.qsize()) as pool:
        for data_dir in args.data_dirs:
            with tempfile.TemporaryDirectory() as scratch:
                compare(Contest(data_dir, Path(scratch), cores), data_dir.name, args.budgets, args.sizes, pool)


if __name__ == "__main__":
    main()
