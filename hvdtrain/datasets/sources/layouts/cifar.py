"""Reads the binary versions of CIFAR-10 and CIFAR-100. A row has label bytes, then 32 x 32 pixels in three planes."""

import re

from hvdtrain.datasets.files import File, Slice
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.layouts.raw_pixels import RawPixels
from hvdtrain.datasets.sources.source import Sample, Source, from_numbers
from hvdtrain.datasets.sources.trees import Tree
from hvdtrain.errors import InputError

_SIDE = 32
_PIXEL_BYTES = 3 * _SIDE * _SIDE
# For each version: the files of each split, the file of class names, and the number of label bytes in a row (the last
# byte is the fine label).
_VERSIONS = [
    ({TRAIN: r"data_batch_\d+\.bin", VALIDATION: r"test_batch\.bin"}, "batches.meta.txt", 1),
    ({TRAIN: r"train\.bin", VALIDATION: r"test\.bin"}, "fine_label_names.txt", 2),
]


def read(tree: Tree, label_base: int | None) -> Source | None:
    for patterns, class_list, label_bytes in _VERSIONS:
        batches = {split: sorted(n for n in tree.files if re.fullmatch(p, n)) for split, p in patterns.items()}
        if any(batches.values()):
            splits = {
                split: [sample for name in names for sample in _samples(name, tree.files[name], label_bytes)]
                for split, names in batches.items()
            }
            listed = tree.files.get(class_list)
            class_names = listed.text().split() if listed else []
            return from_numbers("it has CIFAR's binary batches", splits, class_names, label_base).having_read(listed)
    if {"data_batch_1"} <= tree.files.keys() or {"train", "meta"} <= tree.files.keys():
        raise InputError(
            f"{tree.place}: is CIFAR's Python version, whose pickles can run any code when loaded. "
            "Download the binary version instead."
        )
    return None


def _samples(name: str, batch: File, label_bytes: int) -> list[Sample]:
    content = batch.read()
    stride = label_bytes + _PIXEL_BYTES
    if not content or len(content) % stride:
        raise InputError(f"{batch}: its {len(content):,} bytes are not whole rows of {stride:,}. Download it again.")
    return [
        Sample(
            f"{name}/{row}", content[start - 1], RawPixels(Slice(batch, str(row), start, _PIXEL_BYTES), _SIDE, _SIDE)
        )
        for row, start in enumerate(range(label_bytes, len(content), stride))
    ]
