"""Reads class folders that hold a copy of an image for each of its labels, which is how CVAT exports tags."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace

from hvdtrain.datasets.files import File
from hvdtrain.datasets.sources.layouts import class_folders
from hvdtrain.datasets.sources.naming import means_no_label
from hvdtrain.datasets.sources.several_labels import gather_labels
from hvdtrain.datasets.sources.source import Sample, Source, from_class_names
from hvdtrain.datasets.sources.trees import Tree
from hvdtrain.errors import InputError

_FIRST_BYTES = 4096


def read(tree: Tree, label_base: int | None) -> Source | None:
    """Reads the folders as multi-label data. Returns None if no image is in more than one folder."""
    source = class_folders.read(tree, label_base)
    if not source or not (groups := images_in_several_classes(source)):
        return None
    first = {sample: group[0] for group in groups for sample in group}
    names = [name for name in source.class_names if not means_no_label(name)]
    labelled: dict[str, list[tuple[str, str, File]]] = defaultdict(list)
    images = defaultdict(list)
    for split, samples in source.splits.items():
        for sample in samples:
            name, _, file = first.get(sample, sample)
            images[split].append((name, file))
            if not means_no_label(class_name := source.class_names[sample.label]):
                labelled[split].append((name, class_name, file))
    each = from_class_names(f"{source.reason}, with a copy for each label", labelled, names)
    each = replace(each, reading=source.reading).having_read(*(sample.file for sample in first))
    return gather_labels(each, images, tree.place)


def images_in_several_classes(source: Source) -> list[list[Sample]]:
    """Returns the groups of files in one split that have the same name and bytes, but different labels.

    The cheap comparisons come first, so that for most data sets no file is read at all.
    """
    groups = list(source.splits.values())
    for key in (
        lambda sample: posixpath.basename(sample.name),
        lambda sample: sample.file.size,
        lambda sample: hash(sample.file.start(_FIRST_BYTES)),
        lambda sample: hashlib.sha256(sample.file.read()).digest(),
    ):
        groups = _subdivided(groups, key)
    return groups


def _subdivided(groups: Iterable[list[Sample]], key: Callable[[Sample], Hashable]) -> list[list[Sample]]:
    numbered = [(number, sample) for number, group in enumerate(groups) for sample in group]
    parts = defaultdict(list)
    for number, sample in sorted(numbered, key=lambda pair: pair[1].file.position):
        with suppress(InputError):  # an unreadable file is reported when it is decoded
            parts[number, key(sample)].append(sample)
    return [part for part in parts.values() if any(sample.label != part[0].label for sample in part)]
