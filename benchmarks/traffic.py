"""The bytes that a training step moves through a GPU's memory, read from the program that XLA compiles for it.

Each kernel is taken to read all its operands and to write all its results once, so caches are left out.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.simulated_gpu import build

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", re.MULTILINE)
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
_STEP = """
import sys
from hvdtrain.cluster.connect import connect
cluster = connect("gpu")
from hvdtrain.training.gpu_check import replica_without_data, made_up_batch
phase = {"epoch": [0, 1], "lr": 0.1, "batch_size": int(sys.argv[2]), "image_size": int(sys.argv[3])}
replica = replica_without_data({"model": sys.argv[1], "phases": [phase]}, cluster)
replica.train_on(replica.job.plan.phases[0], made_up_batch(replica))
"""


def compiled_step(folder, card, model, batch_size, image_size):
    """Returns the optimised HLO of the forward and backward pass."""
    flags = f"--xla_gpu_autotune_level=0 --xla_dump_to={folder} --xla_dump_hlo_module_re=.*hvdtrain_model.*"
    variables = {"XLA_FLAGS": f"{flags} {os.environ.get('XLA_FLAGS', '')}", "HVDTRAIN_CACHE": str(folder)}
    command = [sys.executable, "-c", _STEP, model, str(batch_size), str(image_size)]
    subprocess.run(command, env=os.environ | build.environment(card) | variables, check=True, timeout=1200)
    (file,) = folder.glob("*after_optimizations.txt")
    return file.read_text()


def kernels(hlo):
    """Yields each kernel's kind, bytes and text."""
    sizes = {}
    buckets = set(re.findall(r"(%\S+) = f32\[\d{6,}\]\S* parameter", hlo[hlo.index("\nENTRY ") :]))
    for match in _INSTRUCTION.finditer(hlo[hlo.index("\nENTRY ") :]):
        name, shape, operation, operands, rest = match.groups()
        sizes[name] = [_bytes(*array) for array in _ARRAY.findall(shape)]
        if operation not in _NO_KERNEL:
            parts = set(re.findall(r"(%[\w.-]+)(?:#(\d+))?", operands))
            read = sum(sizes[operand][int(index or 0)] for operand, index in parts)
            if any(operand in buckets for operand, _ in parts):
                read = min(read, 2 * sum(sizes[name]))  # a slice of the weights, perhaps cast to half precision
            kind = "convolutions" if "__cudnn$conv" in rest else "the rest"
            yield kind, read + sum(sizes[name]), match[0]


def _bytes(bits, sides):
    return int(bits or 8) // 8 * math.prod(int(side) for side in sides.split(",") if side)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--card", choices=["v100", "a100", "h100"], default="h100")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch_size", type=int, default=740)
    parser.add_argument("--image_size", type=int, default=128)
    parser.add_argument("--dump", type=Path, help="an empty folder in which to keep XLA's files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        hlo = compiled_step(args.dump or Path(scratch), args.card, args.model, args.batch_size, args.image_size)
    totals = Counter()
    for kind, size, _ in kernels(hlo):
        totals.update({"all": size, kind: size})
    for kind, size in totals.most_common():
        print(f"{kind}: {size / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
