"""The accuracy that `tune` and its table reach in a time budget: the rows of docs/performance.md."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

TIMEOUT = 3600


def timed(*words):
    """Returns a command's result, and the seconds from the start of its process to the end."""
    started = time.monotonic()
    command = [sys.executable, "-m", "hvdtrain", *map(str, words), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT)
    return json.loads(done.stdout), time.monotonic() - started


def row(data_dir, budget, seeds, scratch):
    table = scratch / "tuned.yaml"
    _, tuning = timed("tune", "--data_dir", data_dir, "--budget", budget, "--out", table)
    print(table.read_text(), file=sys.stderr)
    scores = []
    times = []
    for seed in seeds:
        flags = ["--strategy", table, "--data_dir", data_dir, "--seed", seed, "--log_dir", scratch / str(seed)]
        summary, seconds = timed("train", *flags, "--verbosity", 0)
        scores.append(summary["eval"]["top1"])
        times.append(seconds)
    each = ", ".join(f"{score:.1%}" for score in scores)
    cells = [
        data_dir.name,
        budget,
        f"{tuning:.0f} s",
        f"{min(times):.0f}-{max(times):.0f} s",
        f"{mean(scores):.1%} ({each})",
    ]
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--run", nargs=2, action="append", required=True, metavar=("PREPARED_DATA", "BUDGET"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    print("| Data | Budget | Tuning | Run | Top-1 |\n|---|---|---|---|---|")
    for data_dir, budget in args.run:
        with tempfile.TemporaryDirectory() as scratch:
            row(Path(data_dir), budget, args.seeds, Path(scratch))


if __name__ == "__main__":
    main()
