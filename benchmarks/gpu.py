"""The GPU rows of docs/performance.md, on one GPU and eight cores. `--small` tries the same commands on a CPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.photos import prepare_photos
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.install.gpus import gpu_models
from hvdtrain.strategy.loading import load_table
from tests.jobs import summary, write_table

PARTS = ["restart", "speed", "vit", "cifar", "trials"]
# These stay off until a real card has shown that they pay.
XLA_TRIALS = {
    "convolutions in CUDA graphs": "--xla_gpu_enable_command_buffer=+CONVOLUTION",
    "fused convolutions": "--xla_gpu_experimental_enable_conv_fusion",
}
TIMEOUT = 900
TOY = {"model": "tests.user_models:without_dropout"}
EIGHT_CORES = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:8]))]


class Rows:
    def __init__(self, args, scratch):
        self._args = args
        self._scratch = scratch
        self._photos = scratch / "photos"
        device = ["--device", "cpu", "--xla"] if args.small else ["--device", "gpu"]
        self._flags = [*device, "--compile_cache", scratch / "compiled"]
        if set(args.only) - {"cifar"}:
            prepare_photos(args.photos, self._photos, training_images=32 if args.small else 6000)

    def restart(self):
        """It comes first, while the cache is empty."""
        flags = ["--strategy", self._table("imagenet-104min"), "--data_dir", self._photos, "--display_every", 1]
        flags += ["--log_dir", self._scratch / "restart", "--max_steps"]
        first, again = (self._seconds_to_first_step(*flags, steps) for steps in (1, 2))
        row("Seconds from a restart to its first step", "The first start", again, first, "at most 0.25")

    def speed(self):
        self._speed("ResNet-50", {"model": "resnet50"}, [96, 128, 224], "1.1")

    def vit(self):
        self._speed("ViT-S/16", {"model": "vit_s16", "optimizer": "adamw"}, [224], "1.0")

    def _speed(self, title, settings, sizes, target):
        sizes, batch = ([16], 4) if self._args.small else (sizes, self._args.batch)
        phases = [
            {"epoch": [100 * number, 100 * number + 100], "lr": 0.001, "batch_size": batch, "image_size": size}
            for number, size in enumerate(sizes)
        ]
        table = settings | (TOY if self._args.small else {})
        table |= {"phases": phases, "eval": {"batch_size": 128 if batch > 4 else 4}}
        # The photos are few, and kept in memory they would flatter us.
        ours = self._bench(table | {"ranks": 8}, "--as_ranks", 8, "--cache_gb", 0, "--device_cache_gb", 0)
        bare = self._bench(table | {"ranks": 1})
        pytorch = self._pytorch(settings["model"], sizes, batch) if self._args.torch_python else [None] * len(sizes)
        for size, whole, alone, theirs in zip(sizes, ours, bare, pytorch, strict=True):
            measure = f"{title} at {size} px, images a second"
            rate = whole["images_per_second"]
            row(measure, "timm, compiled", rate, theirs, target)
            row(measure, "Our bare step", rate, batch / alone["compute"], "0.97")
            parts = ", ".join(f"{part} {1000 * whole[part]:.1f}" for part in ("input", "compute", "allreduce"))
            print(f"{size} px, ms a step: {parts}, together {1000 * whole['together']:.1f}", file=sys.stderr)

    def cifar(self):
        data = self._scratch / "cifar"
        run = self._scratch / "cifar-run"
        prepare(self._args.cifar10, data, [32])
        flags = ["--strategy", self._table("cifar10-fast"), "--data_dir", data, "--log_dir", run, "--target_top1", 0.93]
        subprocess.run(self._command("train", *flags), stdout=sys.stderr, check=True, timeout=TIMEOUT)
        result = summary(run)
        measure = f"Seconds of training `cifar10-fast`, to {result['best']['top1']:.2%} top-1"
        row(measure, "", result["clock"]["train"] + result["clock"]["input"], None, "93% in 60")

    def trials(self):
        batch = 4 if self._args.small else self._args.batch
        phase = {"epoch": [0, 100], "lr": 0.001, "batch_size": batch, "image_size": 16 if self._args.small else 128}
        table = {"model": "resnet50", "ranks": 1, "eval": {"enabled": False}} | (TOY if self._args.small else {})

        def rate(phase, *flags, **variables):
            return self._bench(table | {"phases": [phase]}, *flags, **variables)[0]["images_per_second"]

        usual = rate(phase)
        for title, flag in XLA_TRIALS.items():
            row(f"ResNet-50 with {title}, images a second", "Without", rate(phase, XLA_FLAGS=flag), usual, "none")
        device, host = (rate(phase | {"randaugment": {}}, flag) for flag in ("--device_augment", "--no-device_augment"))
        row("ResNet-50 with RandAugment on the device, images a second", "On the host", device, host, "1.0")

    def _table(self, name):
        if not self._args.small:
            return name
        table = load_table(name).to_json()
        phase = table["phases"][-1] | {"epoch": [0, 1], "lr": 0.01, "lr_method": "linear", "batch_size": 2}
        small = TOY | {"phases": [phase | {"image_size": 16}], "eval": {"batch_size": 4}}
        return write_table(self._scratch, table | small | {"model_options": {}})

    def _command(self, *words):
        return list(map(str, [*EIGHT_CORES, sys.executable, "-m", "hvdtrain", *words, *self._flags]))

    def _seconds_to_first_step(self, *flags):
        started = time.monotonic()
        command = ["timeout", str(TIMEOUT), *self._command("train", *flags)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            seconds = [time.monotonic() - started for line in job.stdout if "steps@" in line]
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, command)
        return seconds[0]

    def _bench(self, table, *flags, **variables):
        where = ["--strategy", write_table(self._scratch, table), "--data_dir", self._photos]
        command = self._command("bench", *where, "--seconds", 0.1 if self._args.small else 2, "--json", *flags)
        result = subprocess.run(
            command, stdout=subprocess.PIPE, env=os.environ | variables, check=True, timeout=TIMEOUT
        )
        return json.loads(result.stdout)["phases"]

    def _pytorch(self, model, sizes, batch):
        """All sizes compile at once, and are then timed one by one."""
        script = [self._args.torch_python, Path(__file__).with_name("contestants") / "compiled_pytorch.py"]
        device = "cpu" if self._args.small else "cuda"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = [["timeout", str(TIMEOUT), *script, device, model, str(size), str(batch)] for size in sizes]
        jobs = [subprocess.Popen(command, **pipes) for command in commands]
        if not all([job.stdout.readline() for job in jobs]):  # noqa: C419 (it waits for each)
            print("PyTorch failed. If the GPU's memory ran out, lower --batch.", file=sys.stderr)
        return [float(rate) if (rate := job.communicate("\n")[0]) else None for job in jobs]


def row(measure, against, ours, theirs, target):
    other = [f"{theirs:,.1f}", f"{ours / theirs:.2f}"] if theirs else ["not run" if against else "", ""]
    print("| " + " | ".join([measure, against, f"{ours:,.1f}", *other, target]) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of full-size ImageNet photos")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10, in any form that `prepare` reads")
    parser.add_argument("--torch_python", help="the python of an environment with timm; without it, no such rows")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--small", action="store_true", help="a toy model on the CPU, whose figures mean nothing")
    args = parser.parse_args()
    if not (args.small or gpu_models()):
        parser.error("there is no NVIDIA GPU here. --small tries the commands on the CPU.")
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        rows = Rows(args, Path(scratch))
        print(f"{'A toy model on a CPU' if args.small else gpu_models()}\n")
        print("| Measure | Against | Ours | Theirs | Ratio | Target |\n|---|---|---|---|---|---|", flush=True)
        for part in PARTS:
            if part in args.only:
                getattr(rows, part)()
    print(f"\nThis took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
