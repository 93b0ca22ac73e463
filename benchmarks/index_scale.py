"""Opens a made-up set of ImageNet's length: 1,281,167 tiny Inception records in 1,024 shards.

    python benchmarks/index_scale.py FOLDER

The set (1 GB) is written into FOLDER once. Each figure comes from a new process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from hvdtrain.datasets.images import encode_jpeg
from hvdtrain.datasets.shards import tfrecord
from hvdtrain.datasets.shards.examples import serialize_example
from hvdtrain.datasets.shards.splits import open_split

SPLITS = {"train": (1_281_167, 1024), "validation": (50_000, 128)}
PHASE = {"epoch": [0, 90], "lr": [0.1, 0.1], "batch_size": 256, "image_size": 128, "data_dir": "."}


def write_set(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    image = encode_jpeg(np.zeros((16, 16, 3), np.uint8))
    examples = ({"image/encoded": image, "image/class/label": label} for label in range(1, 1001))
    records = [tfrecord.frame(serialize_example(example)) for example in examples]
    for split, (count, shards) in SPLITS.items():
        for number, part in enumerate(np.array_split(np.arange(count), shards)):
            if not (path := folder / f"{split}-{number:05}-of-{shards:05}").exists():
                path.write_bytes(b"".join(records[position % 1000] for position in part))


class Meter:
    def __init__(self) -> None:
        self._start = self._read()

    def report(self, what: str) -> None:
        wall, cpu, memory = self._read() - self._start
        print(f"{what}: {wall:.1f} s wall, {cpu:.1f} CPU s, {memory / 1e6:+.0f} MB resident", flush=True)

    @staticmethod
    def _read() -> np.ndarray:
        return np.array([time.monotonic(), time.process_time(), psutil.Process().memory_info().rss])


def measure_indexing(folder: Path) -> None:
    meter = Meter()
    split = open_split(folder, ".", "train")
    meter.report(f"first indexing of {split.count:,} + {SPLITS['validation'][0]:,} records")


def measure_first_batch(folder: Path, resuming: bool) -> None:
    import tensorflow  # noqa: F401  (the clock starts after this import)

    meter = Meter()
    from hvdtrain.input.randomness import shuffled
    from hvdtrain.input.resources import Resources
    from hvdtrain.input.training_batches import TrainingBatches
    from hvdtrain.runs.job import open_job
    from hvdtrain.strategy.loading import load_table
    from hvdtrain.strategy.micro_batches import MicroBatchRange

    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"ranks": 8, "phases": [PHASE]}, file)
        file.flush()
        table = load_table(file.name)
    opening = Meter()
    job = open_job(table, folder)
    shuffled(table.seed, 89, np.arange(2048), SPLITS["train"][0])
    opening.report("  index and order")
    last = job.plan.phases[-1].end_step
    steps = range(last - 100 if resuming else 0, last)
    batches = TrainingBatches(job, [[MicroBatchRange(0, 256)]], steps, Resources(workers=2))
    count = len(next(batches).labels)
    meter.report(f"  first batch of {count}, at step {steps.start:,} of {last:,}")
    batches.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--part", choices=("index", "start", "resume"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part == "index":
        measure_indexing(args.folder)
    elif args.part:
        measure_first_batch(args.folder, args.part == "resume")
    else:
        write_set(args.folder)
        with tempfile.TemporaryDirectory() as cache:
            for part in "index", "start", "resume":
                environment = os.environ | {"HVDTRAIN_CACHE": cache, "TF_CPP_MIN_LOG_LEVEL": "3"}
                subprocess.run([sys.executable, __file__, args.folder, "--part", part], env=environment, check=True)


if __name__ == "__main__":
    main()
