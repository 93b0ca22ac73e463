"""What a lost rank costs, and how evenly ranks share a batch: the table of docs/recovery.md. It needs root.

The model sleeps, so that the figures do not depend on the number of cores. Times are taken from outside the job.
"""

import argparse
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

from hvdtrain.cluster.seats import SILENCE_SECONDS
from tests.launchers.bench import Bench, summary
from tests.launchers.machines import Network
from tests.launchers.storm import RANKS, Storm, set_sleepy_job, steps_logged

STEP_SECONDS = 0.3
CROWDED_SECONDS = 1.5  # for up to 7 ranks, whose own work takes turns on the cores
QUIET = ["--no-log_samples", "--save_checkpoints_steps", "1000", "--no-tensorboard"]


@contextmanager
def sleepy_bench(slices, seconds=STEP_SECONDS):
    with tempfile.TemporaryDirectory() as scratch, closing(Bench(Path(scratch))) as bench:
        set_sleepy_job(bench, 10_000, seconds, slices)
        yield bench
        bench.is_quiet = True


def step_ends(job, seconds):
    """Watches the job, and returns the times at which its steps were logged."""
    times = []
    seen = steps_logged(job)
    deadline = time.monotonic() + seconds
    while (now := time.monotonic()) < deadline:
        if (count := steps_logged(job)) > seen:
            times.append(now)
            seen = count
        time.sleep(0.005)
    return times


def step_seconds(slices, *flags, sleep=STEP_SECONDS):
    with sleepy_bench(slices, sleep) as bench:
        job = bench.launch(*flags, train=[*QUIET, "--set", "eval.enabled=false"])
        job.wait_until(lambda: steps_logged(job) > 1, "the first steps")
        times = step_ends(job, 15)
        return (times[-1] - times[0]) / (len(times) - 1)


def sharing():
    for slices, ranks in [(4, 3), (8, 5), (8, 7), (4, 5)]:
        ratio = step_seconds(slices, "-np", str(ranks), sleep=CROWDED_SECONDS) / (CROWDED_SECONDS * slices / ranks)
        print(f"| A step of {slices} slices on {ranks} ranks, over an even share of the sleep | {ratio:.2f} |")


def overhead():
    times = (f"{1000 * step_seconds(2, '-np', '2', *flags):.1f}" for flags in (["--min_np", "1"], [], ["--mpi"]))
    print(f"| Milliseconds a step with `--min_np`, without it, and under `mpirun` | {', '.join(times)} |")


def stall(storm, fault, seconds):
    """Returns the longest pause between two steps around the fault, less the time of a step."""
    before = step_ends(storm.job, 1)
    fault()
    return max(b - a for a, b in pairwise(before + step_ends(storm.job, seconds - 1))) - STEP_SECONDS


def faults(minutes):
    with sleepy_bench(RANKS) as bench, closing(Network(bench.folder.parent, 1 + RANKS)) as network:
        started = time.monotonic()
        storm = Storm(bench, network, QUIET)
        storm.settle()
        calm = step_ends(storm.job, 10)
        first_step = steps_logged(storm.job)
        stalls = [stall(storm, lambda it=it: storm.kill(storm.hosts[it % RANKS]), 60) for it in range(minutes)]
        speed = (steps_logged(storm.job) - first_step) / (60 * minutes) * (calm[-1] - calm[0]) / (len(calm) - 1)
        silent = stall(storm, lambda: network.unplug(storm.host_of_rank_0()), SILENCE_SECONDS + 8)
        storm.job.signal(15)
        storm.job.wait_until(lambda: summary(bench.run)["status"] == "stopped", "the last save")
        wall = time.monotonic() - started
        storm.job.finish()
        ending = time.monotonic() - started - wall
        goodput = summary(bench.run)["goodput"]
    print(f"| Stall after a kill of rank 0 | median {median(stalls):.1f} s, at most {max(stalls):.1f} |")
    print(f"| Stall after its host falls silent | {silent:.1f} s |")
    print(f"| Steps done again | {goodput['steps_redone']} in {goodput['interruptions']} interruptions |")
    print(f"| Steps under a kill a minute, over those of a calm run | {speed:.1%} |")
    print(f"| Goodput of the whole job | {goodput['fraction']:.1%} |")
    print(f"| The accounts, against the time to the last save | {goodput['seconds']:.1f} s against {wall:.1f} |")
    print(f"| From then until `launch` exits, with one host silent | {ending:.1f} s |")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("--minutes", type=int, default=4)
    parser.add_argument("--only", choices=["sharing", "overhead", "faults"])
    args = parser.parse_args()
    for name, rows in {"sharing": sharing, "overhead": overhead, "faults": lambda: faults(args.minutes)}.items():
        if args.only in (None, name):
            rows()


if __name__ == "__main__":
    main()
