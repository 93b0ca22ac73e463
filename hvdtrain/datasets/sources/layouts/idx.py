"""Reads MNIST-style IDX files, gzipped or not: train-images-idx3-ubyte, train-labels-idx1-ubyte and t10k-*."""

import math
import re
import struct

from hvdtrain.datasets.files import File, Slice, decompressed
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.shards.names import SPLIT_WORDS, choose_splits
from hvdtrain.datasets.sources.layouts.raw_pixels import RawPixels
from hvdtrain.datasets.sources.source import Sample, Source, from_numbers
from hvdtrain.datasets.sources.trees import Tree
from hvdtrain.errors import InputError

_IMAGES = re.compile(rf"([^/]*?({SPLIT_WORDS}|t10k))-images[-.]idx3-ubyte(?:\.gz)?", re.IGNORECASE)


def read(tree: Tree, label_base: int | None) -> Source | None:
    matches = [match for name in tree.files if (match := _IMAGES.fullmatch(name))]
    if not matches:
        return None
    if len({match[1].removesuffix(match[2]) for match in matches}) > 1:
        raise InputError(f"{tree.place}: holds several sets ({some_of(m[0] for m in matches)}). Keep one in a folder.")
    splits = {}
    label_files = []
    for split, match in choose_splits({m[2].lower().replace("t10k", "test"): m for m in matches}).items():
        labels = tree.one(rf"{re.escape(match[1])}-labels[-.]idx1-ubyte(?:\.gz)?")
        if not labels:
            raise InputError(f"{tree.files[match[0]]}: has no {match[1]}-labels-idx1-ubyte beside it. Add that file.")
        splits[split] = _samples(match[1], decompressed(tree.files[match[0]]), decompressed(labels))
        label_files.append(labels)
    return from_numbers("it has *-images-idx3-ubyte files", splits, label_base=label_base).having_read(*label_files)


def _samples(stem: str, images: File, labels: File) -> list[Sample]:
    count, height, width = _shape(images, 3)
    if (label_count := _shape(labels, 1)[0]) != count:
        raise InputError(f"{labels}: has {label_count:,} labels for {count:,} images. Download both files again.")
    area = height * width
    return [
        Sample(f"{stem}/{row}", label, RawPixels(Slice(images, str(row), 16 + row * area, area), height, width))
        for row, label in enumerate(labels.read()[8:])
    ]


def _shape(file: File, dimensions: int) -> tuple[int, ...]:
    header = struct.Struct(f">4s{dimensions}I")
    magic, *shape = header.unpack(file.start(header.size).ljust(header.size))
    if magic != bytes([0, 0, 8, dimensions]) or 0 in shape:
        raise InputError(f"{file}: is not an IDX file of bytes in {dimensions} dimensions. Download it again.")
    if (size := file.size) != (expected := header.size + math.prod(shape)):
        raise InputError(f"{file}: has {size:,} bytes, but its header promises {expected:,}. Download it again.")
    return tuple(shape)
