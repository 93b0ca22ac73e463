"""What pretrained weights, a teacher and balancing are worth on Tiny ImageNet: the rows of docs/performance.md."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from hvdtrain.datasets.prepare.pipeline import prepare

PARTS = ["finetune", "imbalance", "dinov2", "distillation"]
TABLES = Path(__file__).with_name("tables")
SEEDS = (1, 2, 3)
IMBALANCE = 60
TIMEOUT = 3600


class Rows:
    def __init__(self, source, scratch):
        self._source = source
        self._scratch = scratch
        self._data = scratch / "data"
        prepare(source, self._data, [64])

    def finetune(self):
        row("`finetune --budget 10m`", self._run("finetuned", "finetune", self._source, "--budget", "10m"))

    def imbalance(self):
        """The validation split stays balanced. Both runs have the table that `finetune` chose."""
        source = shutil.copytree(self._source, self._scratch / "unbalanced")
        run = self._scratch / "balanced"
        classes = sorted(source.glob("**/train/*/images"))
        for number, folder in enumerate(classes):
            files = sorted(folder.iterdir())
            for file in files[int(len(files) / IMBALANCE ** (number / (len(classes) - 1))) :]:
                file.unlink()
        row(f"`finetune --budget 2m`, {IMBALANCE}:1", self._run(run.name, "finetune", source, "--budget", "2m"))
        flags = ["--strategy", run / "table.yaml", "--data_dir", run / "data", "--set", "every_phase.sampling=uniform"]
        row("The same table, unweighted", self._run("unweighted", "train", *flags))

    def dinov2(self):
        row("`dinov2-finetune`", self._train("dinov2", "dinov2-finetune"))

    def distillation(self):
        row("The teacher", self._train("teacher", TABLES / "teacher.yaml"))
        for name, flags in {"alone": [], "taught": ["--set", f"teacher={self._scratch / 'teacher'}"]}.items():
            runs = (self._train(f"{name}-{seed}", TABLES / "student.yaml", "--seed", seed, *flags) for seed in SEEDS)
            row(f"The student, {name}", *runs)

    def _train(self, name, table, *flags):
        return self._run(name, "train", "--strategy", table, "--data_dir", self._data, *flags)

    def _run(self, name, *words):
        command = [sys.executable, "-m", "hvdtrain", *map(str, words), "--log_dir", self._scratch / name, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT).stdout)


def row(title, *summaries):
    scores = [summary["eval"]["balanced_top1"] for summary in summaries]
    each = f" ({', '.join(f'{score:.1%}' for score in scores)})" if len(scores) > 1 else ""
    seconds = mean(summary["clock"]["total"] for summary in summaries)
    print(f"| {title} | {mean(scores):.1%}{each} | {seconds:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.transfer", description=__doc__)
    parser.add_argument("source", type=Path, help="20 classes of Tiny ImageNet, in its own layout")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = Rows(args.source, Path(scratch))
        print("| Run | Balanced top-1 | Seconds of training |\n|---|---|---|")
        for part in args.only:
            getattr(rows, part)()


if __name__ == "__main__":
    main()
