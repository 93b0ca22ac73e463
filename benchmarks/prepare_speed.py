"""Compares `hvdtrain prepare` with a plain Pillow script on one core, and shows how it scales.

    python benchmarks/prepare_speed.py PHOTOS [--repeat 10] [--rounds 3]

PHOTOS is a folder of JPEGs. Both programs run as whole processes, start-up included, and write sizes 160 and 320.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hvdtrain.datasets.files import DiskFile
from hvdtrain.datasets.shards.index import read_examples
from hvdtrain.datasets.sources.trees import list_images

SIZES = (160, 320)

# Like `prepare`, it never enlarges. It is spared the shuffle, the checksums and the index.
PLAIN_PILLOW = """
import sys
from pathlib import Path
from PIL import Image

source, dest = map(Path, sys.argv[1:])
dest.mkdir()
for path in sorted(source.glob("train/*/*")):
    image = Image.open(path).convert("RGB")
    for size in (160, 320):
        scale = min(1, size / min(image.size))
        resized = image.resize((round(image.width * scale), round(image.height * scale)), Image.LANCZOS)
        resized.save(dest / f"{size}-{path.name}", "JPEG", quality=90)
"""


class Cost(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_mb: float


def measure(*arguments: object) -> Cost:
    start = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    messages = process.stderr.read() if process.stderr else b""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(messages.decode())
    return Cost(usage.ru_utime + usage.ru_stime, time.monotonic() - start, usage.ru_maxrss / 1024)


def run_prepare(source: Path, dest: Path) -> Cost:
    shutil.rmtree(dest, ignore_errors=True)
    return measure("-m", "hvdtrain", "prepare", source, dest, "--workers", 1)


def run_pillow(source: Path, dest: Path) -> Cost:
    shutil.rmtree(dest, ignore_errors=True)
    return measure("-c", PLAIN_PILLOW, source, dest)


def repeated(photos: list[Path], times: int, folder: Path) -> Path:
    for number, photo in enumerate(photos):
        (folder / "train" / f"class{number}").mkdir(parents=True)
        for copy in range(times):
            (folder / "train" / f"class{number}" / f"{number}-{copy}.jpg").symlink_to(photo.resolve())
    return folder


def psnr(photo: Path, jpeg: bytes) -> float:
    result = Image.open(io.BytesIO(jpeg)).convert("RGB")
    reference = Image.open(photo).convert("RGB").resize(result.size, Image.Resampling.LANCZOS)
    squared_error = np.mean((np.asarray(result, float) - np.asarray(reference, float)) ** 2)
    return float(10 * np.log10(255**2 / max(squared_error, 1e-9)))


def report_quality(photos: list[Path], ours: Path, plain: Path, size: int) -> None:
    examples = (
        item[-1] for shard in (ours / str(size)).glob("train-*") for item in read_examples(DiskFile(str(shard)))
    )
    prepared = {Path(example.name).name: example.image for example in examples if example.name.endswith("-0.jpg")}
    # A photo that needs no resizing is kept as it is, and its infinite PSNR would flatter the mean.
    resized = {f"{number}-0.jpg": photo for number, photo in enumerate(photos) if min(Image.open(photo).size) > size}
    for who, jpegs in ("prepare", prepared), ("Pillow", {n: (plain / f"{size}-{n}").read_bytes() for n in resized}):
        decibels = [psnr(photo, jpegs[name]) for name, photo in resized.items()]
        kilobytes = statistics.mean(len(jpegs[name]) for name in resized) / 1000
        print(f"{who:8} {size} px: mean PSNR {statistics.mean(decibels):.2f} dB, {kilobytes:.1f} kB an image")


def report(who: str, images: int, costs: list[Cost]) -> Cost:
    cost = Cost(*map(statistics.median, zip(*costs, strict=True)))
    print(
        f"{who:8} {images:7,} images: {cost.cpu_seconds:6.1f} CPU s ({images / cost.cpu_seconds:.0f} img/s), "
        f"{cost.wall_seconds:6.1f} s wall, peak {cost.peak_mb:.0f} MB"
    )
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--repeat", type=int, default=10, help="copies of each photo")
    parser.add_argument("--rounds", type=int, default=3, help="alternating runs, of which the median counts")
    parser.add_argument("--no_scaling", action="store_true", help="leave out the run on ten times the images")
    args = parser.parse_args()
    photos = list_images([args.photos])
    images = len(photos) * args.repeat
    with tempfile.TemporaryDirectory() as scratch:
        ours = Path(scratch, "ours")
        plain = Path(scratch, "plain")
        source = repeated(photos, args.repeat, Path(scratch, "source"))
        rounds = [(run_pillow(source, plain), run_prepare(source, ours)) for _ in range(args.rounds)]
        baseline = report("Pillow", images, [pair[0] for pair in rounds])
        small = report("prepare", images, [pair[1] for pair in rounds])
        print(f"speed per core: {baseline.cpu_seconds / small.cpu_seconds:.2f} times Pillow's")
        for size in SIZES:
            report_quality(photos, ours, plain, size)
        if not args.no_scaling:
            source = repeated(photos, 10 * args.repeat, Path(scratch, "tenfold"))
            large = report("prepare", 10 * images, [run_prepare(source, ours)])
            time_ratio = large.cpu_seconds / small.cpu_seconds
            memory_ratio = large.peak_mb / small.peak_mb
            print(f"ten times the images: {time_ratio:.1f} times the CPU time, {memory_ratio:.2f} times the memory")


if __name__ == "__main__":
    main()
