"""How many planted wrong labels and copies `audit` finds: the figures of docs/performance.md."""

import argparse
import csv
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from PIL import Image, ImageOps

import hvdtrain

WRONG = 0.05
LOOKED_AT = 0.075
COPIES_OF_A_KIND = 10
COPIES = {
    "halved": lambda image: image.reduce(2),
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: ImageOps.crop(image, min(image.size) // 20),
}


def plant(source, count, folder):
    """Copies `count` photos, the first of them into wrong classes. Returns the names of those."""
    rolls = random.Random(0)
    photos = rolls.sample(sorted(source.glob("*/*")), count)
    wrong = photos[: round(WRONG * count)]
    classes = sorted({photo.parent.name for photo in photos})
    for name in classes:
        (folder / name).mkdir(parents=True)
    for photo in photos:
        others = [name for name in classes if name != photo.parent.name]
        shutil.copy(photo, folder / (rolls.choice(others) if photo in wrong else photo.parent.name))
    for kind, change in COPIES.items():
        for photo in (photos.pop() for _ in range(COPIES_OF_A_KIND)):
            change(Image.open(photo).convert("RGB")).save(folder / photo.parent.name / f"{kind}-{photo.stem}.jpg")
    return {photo.name for photo in wrong}


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def kind_of(pair):
    shorter, longer = sorted((Path(pair[key]).stem for key in ("source", "copy_of")), key=len)
    return longer.removesuffix(f"-{shorter}") if longer.endswith(f"-{shorter}") else "not planted"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.audit", description=__doc__)
    parser.add_argument("source", type=Path, help="a folder for each class")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--pretrained")
    parser.add_argument("--out", type=Path, help="keeps the audit")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        photos = Path(scratch, "photos")
        out = args.out or Path(scratch, "audit")
        wrong = plant(args.source, args.count, photos)
        started = time.monotonic()
        counts = hvdtrain.audit(photos, out=out, pretrained=args.pretrained)
        print(f"{counts['images']} images in {time.monotonic() - started:.0f} s, {counts['doubtful']} doubtful")
        first = rows(out / "labels.csv")[: round(LOOKED_AT * args.count)]
        found = sum(Path(row["source"]).name in wrong for row in first)
        print(f"{found} of {len(wrong)} wrong labels are in the first {len(first)} rows")
        print(f"Copies, of {COPIES_OF_A_KIND} each: {dict(Counter(map(kind_of, rows(out / 'duplicates.csv'))))}")


if __name__ == "__main__":
    main()
