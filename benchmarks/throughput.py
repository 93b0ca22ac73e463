"""The rows of the table that are in images a second."""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.photos import prepare_photos
from benchmarks.turns import Contestant, race, row, spread
from hvdtrain.datasets.shards.splits import open_split
from tests.jobs import launcher_words, write_table
from tests.ports import free_port

CONTESTANTS = Path(__file__).with_name("contestants")
BATCH = 32
INPUT_BATCH = 125
SIZE = 128
RESNET50_BYTES = 4 * 24_020_282  # with 250 classes
CORES = sorted(os.sched_getaffinity(0))[:2]
ONE_CORE, TWO_CORES = (["taskset", "-c", ",".join(map(str, CORES[:count]))] for count in (1, 2))
TENSORFLOW = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}


class Throughput:
    def __init__(self, photos, torch_python, rounds, scratch):
        """Every contestant reads the same JPEG bytes: as records, or for PyTorch as files."""
        self._torch = torch_python
        self._rounds = rounds
        self._scratch = scratch
        self._data = scratch / "data"
        prepare_photos(photos, self._data, training_images=1000)
        for size in ("160", "320"):
            split = open_split(self._data, size, "train")
            (scratch / size).mkdir()
            for number, jpeg in enumerate(split.read(np.arange(split.count))):
                (scratch / size / f"{number}.jpg").write_bytes(jpeg)

    def input(self):
        for folder, size in (("160", 128), ("320", 224)):
            arguments = [size, INPUT_BATCH]
            commands = {
                "ours": self._our_input(folder, size),
                "tf.data": [
                    sys.executable,
                    CONTESTANTS / "with_tensorflow.py",
                    "input",
                    self._data / folder,
                    *arguments,
                ],
                "torch": [self._torch, CONTESTANTS / "with_pytorch.py", "input", self._scratch / folder, *arguments],
            }
            rates = race(
                [Contestant(name, ONE_CORE + it, INPUT_BATCH, 20, TENSORFLOW) for name, it in commands.items()],
                self._rounds,
            )
            measure = f"Input on one core, {folder} set to {size} px"
            row(measure, "Stock tf.data", rates["ours"], rates["tf.data"], "1.5")
            row(measure, "DataLoader with Pillow", rates["ours"], rates["torch"], "2")

    def randaugment(self):
        commands = {"plain": self._our_input("320", 224), "with": self._our_input("320", 224, randaugment={})}
        rates = race([Contestant(name, ONE_CORE + it, INPUT_BATCH, 16) for name, it in commands.items()], self._rounds)
        with_it, plain = ([1e6 / rate for rate in rates[name]] for name in ("with", "plain"))
        row("Microseconds an image with RandAugment (2, 9), 224 px", "Without it", with_it, plain, "at most 1.5")

    def serial(self):
        """All the CPU time of the rank's own process, in any thread, while workers do the rest."""
        for folder, size, batch in (("160", 128, 740), ("320", 224, 256)):
            command = TWO_CORES + self._our_input(folder, size, "--input_workers", 2, batch=batch)
            race([rank := Contestant("rank", command, batch, 8000 // batch)], self._rounds)
            measure = f"Microseconds an image that do not spread over cores, {batch} at {size} px"
            print(f"| {measure} | | {spread(rank.own_microseconds)} | | | at most 10 |", flush=True)

    def caches(self):
        for batch in (740, INPUT_BATCH):  # the default table's, and a small one
            rates = self._with_and_without_cache(
                "input", self._flags(1, batch, model="resnet8"), batch, 25_000 // batch
            )
            row(f"Input on one core from the cache, {batch} at 128 px", "No cache", *rates, "4")
        flags = self._flags(1, size=288, folder="320", model="resnet8", evaluation_batch=128)
        rates = self._with_and_without_cache("evaluation", flags, images=250, steps=100, uncached_steps=2)
        row("Input of later evaluations on one core, 288 px", "No cache", *rates, "10")

    def training(self):
        for ranks in (1, 2):
            rates = race([self._ours("ours", ranks), self._keras(ranks), self._pytorch("fp32", ranks)], self._rounds)
            measure = f"ResNet-50, {ranks} rank{'s' * (ranks > 1)}, fp32"
            row(measure, "Keras", rates["ours"], rates["keras"], "1.3")
            row(measure, "PyTorch", rates["ours"], rates["fp32"], "1.0")

    def vit(self):
        ours = self._ours("ours", 1, "--model", "vit_s16", "--set", "optimizer=adamw")
        rates = race([ours, self._pytorch("fp32", 1, model="vit_s16")], self._rounds)
        row("ViT-S/16, 1 rank, fp32", "timm", rates["ours"], rates["fp32"], "1.0")

    def bf16(self):
        is_native = "bf16" in Path("/proc/cpuinfo").read_text()
        batch, kind = (BATCH, "bf16") if is_native else (2, "emulated bf16, batch 2")  # or a step takes a minute
        for ranks in (1, 2):
            ours = self._ours("ours", ranks, "--precision", "bf16", batch=batch, steps=2)
            rates = race([ours, self._pytorch("bf16", ranks, batch, steps=2)], self._rounds)
            row(f"ResNet-50, {ranks} rank{'s' * (ranks > 1)}, {kind}", "PyTorch", rates["ours"], rates["bf16"], "none")

    def overhead(self):
        bare = Contestant(
            "bare", [*TWO_CORES, sys.executable, CONTESTANTS / "ours.py", "bare", *self._flags(1)], BATCH, 10
        )
        # Measuring batch norm's statistics would add 8 steps to each of these unusually frequent saves.
        whole = self._ours("whole", 1, "--save_checkpoints_steps", 10, "--set", "bn_statistics=moving", steps=10)
        rates = race([whole, bare], self._rounds)
        row("Trainer, logging every step, saving every 10", "Its bare step", rates["whole"], rates["bare"], "0.95")

    def scaling(self):
        rates = race([self._ours("two", 2), self._ours("one", 1, cores=ONE_CORE)], self._rounds)
        row(
            "2 ranks on a core each",
            "Twice one rank on one core",
            rates["two"],
            [2 * it for it in rates["one"]],
            "0.92",
        )

    def slow_link(self):
        from tests.launchers.machines import SSH_PORT, Network

        step_seconds = BATCH / statistics.median(race([self._ours("one", 1, cores=ONE_CORE)], 1)["one"])
        megabits = round(8 * RESNET50_BYTES / 1e6 / (step_seconds / 2))  # each host sends the gradients' size once
        options = {"ours": ["--compression", "fp16"], "overlap": [], "plain": ["--bucket_mb", 10**6]}
        field = []
        networks = []
        try:
            for name, flags in options.items():
                networks.append(network := Network(Path(tempfile.mkdtemp(dir=self._scratch))))
                for machine in (network.a, network.b):
                    machine.shell('tc qdisc add dev eth0 root tbf rate "$1"mbit burst 1mb latency 100ms', str(megabits))
                hosts = ",".join(machine.name for machine in network.hosts)
                launch = [sys.executable, "-m", "hvdtrain", "launch", "-H", hosts, "-p", SSH_PORT, "--"]
                words = [*launch, *self._flags(2), "--num_intraop_threads", 1, *flags]
                field.append(
                    Contestant(name, TWO_CORES + network.a.command(words), 2 * BATCH, 2, also_pids=(network.b.pid,))
                )
            rates = race(field, self._rounds)
        finally:
            for network in networks:
                network.close()
        measure = f"2 hosts at {megabits} Mbit/s"
        against = "No overlap, no compression"
        row(f"{measure}, overlap and fp16 compression", against, rates["ours"], rates["plain"], "1.25")
        row(f"{measure}, overlap alone", against, rates["overlap"], rates["plain"], "none")

    def _with_and_without_cache(self, part, flags, images, steps, uncached_steps=None):
        command = [*ONE_CORE, sys.executable, CONTESTANTS / "ours.py", part, *flags]
        field = [
            Contestant("cached", command, images, steps),
            Contestant("uncached", [*command, "--cache_gb", 0], images, uncached_steps or steps // 3),
        ]
        return race(field, self._rounds).values()

    def _flags(self, ranks, batch=BATCH, size=SIZE, folder="160", model="resnet50", evaluation_batch=1, **keys):
        phase = {"epoch": [0, 10_000], "lr": 0.001, "batch_size": batch, "image_size": size, "data_dir": folder}
        table = {
            "ranks": ranks,
            "model": model,
            "phases": [phase | keys],
            "eval": {"batch_size": evaluation_batch, "every_epochs": 0},
        }
        where = ["--data_dir", self._data, "--log_dir", tempfile.mkdtemp(dir=self._scratch)]
        return ["--strategy", write_table(self._scratch, table), *where, "--display_every", 1]

    def _our_input(self, folder, size, *more, batch=INPUT_BATCH, **keys):
        flags = self._flags(1, batch, size, folder, model="resnet8", **keys)
        return [sys.executable, CONTESTANTS / "ours.py", "input", *flags, "--cache_gb", 0, *more]

    def _ours(self, name, ranks, *flags, batch=BATCH, steps=None, cores=TWO_CORES):
        launcher = launcher_words("mpirun", ranks) if ranks > 1 else []
        command = [
            *cores,
            *launcher,
            sys.executable,
            "-m",
            "hvdtrain",
            *self._flags(ranks, batch),
            "--cache_gb",
            0,
            *flags,
        ]
        return Contestant(name, command, ranks * batch, steps or 4 // ranks)

    def _pytorch(self, precision, ranks, batch=BATCH, steps=None, model="resnet50"):
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
            f"--nproc-per-node={ranks}",
        ]
        script = [CONTESTANTS / "with_pytorch.py", precision, self._scratch / "160", SIZE, batch, model]
        command = [*TWO_CORES, self._torch, *torchrun * (ranks > 1), *script]
        return Contestant(precision, command, ranks * batch, steps or 4 // ranks, {"OMP_NUM_THREADS": str(2 // ranks)})

    def _keras(self, ranks):
        command = [
            *TWO_CORES,
            sys.executable,
            CONTESTANTS / "with_tensorflow.py",
            "train",
            self._data / "160",
            SIZE,
            BATCH,
        ]
        if ranks > 1:
            cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
            configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in range(2)]
            both = 'a=$1 b=$2; shift 2; TF_CONFIG=$b "$@" >/dev/null & TF_CONFIG=$a "$@"'
            command = ["sh", "-c", both, "sh", *configs, *command]
        return Contestant("keras", command, ranks * BATCH, 4 // ranks, TENSORFLOW)
