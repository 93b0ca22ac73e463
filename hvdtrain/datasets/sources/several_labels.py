"""Converts between a multi-label source and the same source with one sample per label.

Classes are named, numbered and matched between splits in the form with one sample per label.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from hvdtrain.datasets.files import AbsentFile, File
from hvdtrain.datasets.labels import MAX_CLASSES
from hvdtrain.datasets.sources.source import Sample, Source
from hvdtrain.errors import InputError


def one_label_each(source: Source) -> Source:
    """Returns the source with one sample for each label of each image. Images with no label are dropped."""
    splits = {
        split: [sample._replace(label=label) for sample in samples for label in source.classes_of(sample)]
        for split, samples in source.splits.items()
    }
    return replace(source, splits=splits, label_sets=None)


def gather_labels(source: Source, images: Mapping[str, Iterable[tuple[str, File]]], place: object) -> Source:
    """Returns a multi-label source from a source with one sample per label. This is the inverse of `one_label_each`.

    `images` has the name and file of every image of each split, in order. It may repeat images.
    """
    chosen: dict[str, list[tuple[str, File, tuple[int, ...]]]] = {}
    for split, listed in images.items():
        labels: dict[object, set[int]] = defaultdict(set)
        for name, label, file in source.splits.get(split, ()):
            labels[_identity(name, file)].add(label)
        first: dict[object, tuple[str, File]] = {}
        for name, file in listed:
            first.setdefault(_identity(name, file), (name, file))
        chosen[split] = [(name, file, tuple(sorted(labels[key]))) for key, (name, file) in first.items()]
    combinations = sorted({labels for group in chosen.values() for _, _, labels in group})
    if len(combinations) > MAX_CLASSES:
        raise InputError(
            f"{place}: has {len(combinations):,} combinations of labels, over the limit of {MAX_CLASSES:,}."
        )
    numbers = {labels: number for number, labels in enumerate(combinations)}
    splits = {split: [Sample(name, numbers[labels], file) for name, file, labels in it] for split, it in chosen.items()}
    return replace(source, splits=splits, label_sets=combinations)


def _identity(name: str, file: File) -> object:
    """Returns a key that identifies an image, so that two spellings of a path count as one image.

    A missing file is identified by its name, because its File object only refers to the line that lists it.
    """
    return name if isinstance(file, AbsentFile) else file
