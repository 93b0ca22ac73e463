"""Kills a job with SIGKILL at random moments, saves included, and checks that it still ends with the same weights.

python -m tests.kill_storm --kills 30
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

from hvdtrain.datasets.prepare.pipeline import prepare
from tests import jobs


def storm(folder, kills, ranks, seed):
    prepare(jobs.write_pictures(folder / "source", {"train": 150, "val": 20}), folder / "data", [24])
    table = jobs.small_table(model_options={"width": 48})
    # Slow saves and steps, so that many kills land inside a save and few runs get far.
    faults = [{"do": "jitter"}, {"do": "sleep", "seconds": 0.05, "at": "save"}]
    flags = ["--num_epochs", 2 + 2 * kills, "--save_checkpoints_steps", 2, "--keep_checkpoints", 2, "--bucket_mb", 0.05]

    def start(name):
        return jobs.start(table, folder / "data", folder / name, *flags, ranks=ranks, faults=faults)

    start("straight").finish()
    chance = random.Random(seed)
    in_saves = 0
    for kill in range(1, kills + 1):
        job = start("killed")
        victims = []
        if chance.random() < 0.15:
            time.sleep(chance.uniform(1, 8))  # during start-up
        else:
            job.wait_for("phase 2:")
            victims = job.processes()
            job.wait_for("Log @train")
            time.sleep(chance.uniform(0, 0.5))
        for process in victims:
            process.kill()
        job.kill()
        in_saves += any((folder / "killed/checkpoints").glob(".*.partial"))
        saved = [step for step, _ in jobs.RunFolder(folder / "killed").checkpoints.listing()]
        print(f"kill {kill}: checkpoints at {saved}; {in_saves} kills inside a save so far", flush=True)
    start("killed").finish()

    def outcome(name):
        steps = [
            (record["kind"], record["step"], record["loss"]) for record in jobs.RunFolder(folder / name).read_metrics()
        ]
        return jobs.summary(folder / name)["weights_sha256"], steps

    straight = outcome("straight")
    killed = outcome("killed")
    print(f"straight {straight[0]}\nkilled   {killed[0]}\nlogs {'equal' if straight[1] == killed[1] else 'DIFFER'}")
    return straight == killed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", type=Path, help="an empty folder to work in (default: a temporary one)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if storm(args.dir or Path(temporary), args.kills, args.ranks, args.seed) else 1)
