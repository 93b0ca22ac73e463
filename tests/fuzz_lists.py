"""Feeds damaged lists to the list reader, and fails on a traceback or on too much time or memory.

python -m tests.fuzz_lists SECONDS [SEED]
"""

import logging
import random
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

from hvdtrain.datasets.census import Census
from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.errors import InputError
from tests.datasets.writers import photo, write_files

CPU_SECONDS_A_LIST = 10
MEMORY_BYTES = 1 << 30
LONGEST_LIST = 400_000
IMAGES = ["train/cat/0.jpg", "train/dog/0.jpg", "train/dog/a b.jpg", "val/0.jpg", "val/é,1.jpg"]
NAMES = ["train.txt", "val.txt", "test.csv", "labels.csv", "other.tsv", "meta/train.txt", "val/metadata.csv"]
LISTS = [
    "cat/0.jpg 0\ndog/0.jpg 1\ndog/a b.jpg 1\n",
    'file,label,split\ntrain/cat/0.jpg,cat,train\ntrain/dog/0.jpg,dog,train\n"val/é,1.jpg",dog,val\n',
    "id;label_cat;label_dog;is_valid\ncat/0;1;0;False\ndog/0;0;1;False\nval/0;0;1;True\n",
    ",class_id,class_name,path\n0,0.0,cat,C:\\x\\train\\cat\\0.JPG\n1,1.0,dog,./train/dog/0.jpg\n",
    "cat/0\ndog/0\ndog/a b\n",
    "1 cat\n2 dog\n",
]
PIECES = [
    *",;|\t \"'\n\r\0#/\\.-_01e\ufeff\xa0²٣İ",
    *("..", "../", "label", "class", "split", "train", "test", "-1", "1e99", "999999", "#N/A", ".jpg", "a/", "1,"),
    *IMAGES,
]


def damaged(draw):
    text = draw.choice(LISTS)
    for _ in range(draw.choice([0, 1, 1, 2, 4, 12])):
        start = draw.randrange(len(text) + 1)
        end = start + draw.choice([0, 0, 1, 5, 30])
        piece = draw.choice([*PIECES, "", text[start:end], text[:start], draw.choice(LISTS)])
        times = draw.choices([1, 3, 1000, LONGEST_LIST], [300, 30, 3, 1])[0]
        text = (text[:start] + piece * min(times, LONGEST_LIST // (len(piece) or 1)) + text[end:])[: 2 * LONGEST_LIST]
    content = text.encode(draw.choice(["utf-8"] * 5 + ["utf-8-sig", "utf-16", "cp1252"]), "replace")
    return content[: draw.randrange(len(content) + 1)] + draw.randbytes(3) if draw.random() < 0.1 else content


def is_read(root, draw):
    lists = {name: damaged(draw) for name in draw.sample([*NAMES, "classes.txt"], draw.randint(1, 3))}
    paths = [write_files(root, lists) / name for name in lists]
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS_A_LIST)
    try:
        Census.of_source(open_source(draw.choice([root, paths[0], {"train": paths[0], "validation": paths[-1]}])))
    except InputError:
        return False
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        for path in paths:
            path.unlink()
    return True


def overrun(*_):
    raise RuntimeError(f"one source took over {CPU_SECONDS_A_LIST} s")


def main(seconds, first_seed=0):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    logging.disable()  # the text decoder remarks on every bad byte
    signal.signal(signal.SIGVTALRM, overrun)
    end = time.monotonic() + seconds
    seed = first_seed
    read = 0
    slowest = (0.0, 0)
    with tempfile.TemporaryDirectory() as folder:
        root = write_files(Path(folder), {name: photo(0, name) for name in IMAGES})
        while time.monotonic() < end:
            start = time.process_time()
            try:
                read += is_read(root, random.Random(seed))
            except Exception as error:
                error.add_note(f"with the seed {seed}")
                raise
            slowest = max(slowest, (time.process_time() - start, seed))
            seed = seed + 1
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{seed - first_seed:,} sources, {read:,} read; slowest {slowest[0]:.1f} s (seed {slowest[1]}); {peak} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
