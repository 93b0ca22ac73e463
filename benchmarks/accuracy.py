"""The accuracy that hvdtrain reaches from scratch and by fine-tuning, and how soon: the rows of docs/performance.md."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from hvdtrain.datasets.prepare.pipeline import prepare

PARTS = ["cifar10", "imagewoof", "vit", "finetune", "resnet"]
TABLES = Path(__file__).with_name("tables")
TRAINING_IMAGES = (120, 120, 120, 12)
TEST_IMAGES = 50
TIMEOUT = 3 * 3600


class Rows:
    def __init__(self, args, scratch):
        self._args = args
        self._scratch = scratch

    def cifar10(self):
        self._tuned("CIFAR-10", self._prepared(self._args.cifar10, 32), "3m")

    def imagewoof(self):
        self._tuned("Imagewoof", self._prepared(self._args.imagewoof, 160), "5m")

    def resnet(self):
        self._side_by_side(["resnet18-plain", "resnet18-fast"], self._prepared(self._args.imagewoof, 160))

    def vit(self):
        self._side_by_side(["vit-plain", "vit-fast"], self._prepared(self._args.cifar10, 32))

    def finetune(self):
        runs = [self._run("finetune", self._unbalanced(it), "--budget", "4m", "--seed", it) for it in self._args.seeds]
        row("`finetune --budget 4m`, balanced top-1", runs, "balanced_top1")

    def _tuned(self, title, data, budget):
        table = self._scratch / f"{title}.yaml"
        tuning = timed("tune", "--data_dir", data, "--budget", budget, "--out", table)
        print(table.read_text(), file=sys.stderr)
        print(f"| `tune --budget {budget}` on {title} | {tuning['seconds']:.0f} | |", flush=True)
        runs = [self._run("train", "--strategy", table, "--data_dir", data, "--seed", it) for it in self._args.seeds]
        row("Its table", runs)

    def _side_by_side(self, tables, data):
        """The tables take turns, so that a drift in the machine's speed affects both."""
        runs = {table: [] for table in tables}
        for seed in self._args.seeds:
            for table in tables:
                flags = ["--data_dir", data, "--seed", seed, "--precision", self._args.precision]
                runs[table].append(self._run("train", "--strategy", TABLES / f"{table}.yaml", *flags))
        for table in tables:
            row(f"`{table}`", runs[table])

    def _prepared(self, source, size):
        data = self._scratch / f"prepared-{size}"
        if not data.exists():
            prepare(source, data, [size])
        return data

    def _unbalanced(self, seed):
        """Returns a folder with a few images of four of CIFAR-10's classes. The seed draws the classes and images."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        draw = random.Random(seed)
        classes = draw.sample(sorted(it.name for it in (self._args.cifar10 / "train").iterdir()), len(TRAINING_IMAGES))
        print(f"Seed {seed}: {', '.join(classes[:-1])}, and the rare class {classes[-1]}", file=sys.stderr)
        for name, training_images in zip(classes, TRAINING_IMAGES, strict=True):
            for split, count in {"train": training_images, "test": TEST_IMAGES}.items():
                (folder / split / name).mkdir(parents=True)
                for file in draw.sample(sorted((self._args.cifar10 / split / name).iterdir()), count):
                    shutil.copy(file, folder / split / name)
        return folder

    def _run(self, *words):
        return timed(*words, "--log_dir", tempfile.mkdtemp(dir=self._scratch), "--verbosity", 0)


def timed(*words):
    """Returns a command's result, with the seconds from the start of its process to the end."""
    started = time.monotonic()
    command = [sys.executable, "-m", "hvdtrain", *map(str, words), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT)
    return json.loads(done.stdout) | {"seconds": time.monotonic() - started}


def row(title, runs, metric="top1"):
    scores = [run["eval"][metric] for run in runs]
    times = [run["seconds"] for run in runs]
    each = ", ".join(f"{score:.1%}" for score in scores)
    print(
        f"| {title} | {mean(times):.0f} ({min(times):.0f}-{max(times):.0f}) | {mean(scores):.1%} ({each}) |", flush=True
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("cifar10", type=Path, help="CIFAR-10, as train/CLASS/ and test/CLASS/")
    parser.add_argument("imagewoof", type=Path, help="Imagewoof, as train/CLASS/ and val/CLASS/")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--precision", default="bf16", help="of the rows whose table is not tuned (default: bf16)")
    args = parser.parse_args()
    print("| Run | Seconds | Top-1 |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        rows = Rows(args, Path(scratch))
        for part in args.only:
            getattr(rows, part)()


if __name__ == "__main__":
    main()
