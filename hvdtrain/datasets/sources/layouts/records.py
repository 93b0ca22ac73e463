"""Reads Inception and TFDS records as a source, so that `prepare` can make other sizes.

Training reads such records directly, without this module.
"""

from hvdtrain.datasets.files import Slice
from hvdtrain.datasets.labels import Classes, settle_classes
from hvdtrain.datasets.shards import tfds, tfrecord
from hvdtrain.datasets.shards.index import (
    INDEX_NAME,
    check_count,
    image_start,
    index_files,
    lost_class_names,
    note_synset,
    read_examples,
    stated_class_names,
)
from hvdtrain.datasets.shards.names import find_shards, is_tfds, missing_shards
from hvdtrain.datasets.sources.several_labels import gather_labels
from hvdtrain.datasets.sources.source import Sample, Source, from_numbers
from hvdtrain.datasets.sources.trees import Tree


def read_tfds(tree: Tree, label_base: int | None) -> Source | None:
    shards = find_shards(filter(is_tfds, tree.files))
    return _read(tree, shards, tfds.stated_classes(tree.files), label_base) if shards else None


def read_inception(tree: Tree, label_base: int | None) -> Source | None:
    if not (shards := find_shards(tree.files)):
        return None
    names = stated_class_names(tree.files[INDEX_NAME]) if INDEX_NAME in tree.files else None
    return _read(tree, shards, Classes(tuple(names), 1, "its index says so") if names else None, label_base)


def _read(tree: Tree, shards: dict[str, list[str]], stated: Classes | None, label_base: int | None) -> Source:
    splits: dict[str, list[Sample]] = {split: [] for split in shards}
    synsets: dict[str, dict[int, str]] = {split: {} for split in shards}
    combinations: dict[int, tuple[int, ...]] = {}
    for split, names in shards.items():
        for error in missing_shards(tree.place, names):
            raise error
        counts = tfds.stated_counts(tree.files, names)
        for name in names:
            file = tree.files[name]
            before = len(splits[split])
            for offset, payload, _, example in read_examples(file):
                note_synset(synsets[split], example.label, example.synset, tfrecord.place(file, offset))
                start = offset + tfrecord.HEADER_BYTES + image_start(payload, example.image)
                image = Slice(file, str(offset), start, len(example.image))
                splits[split].append(Sample(example.name or f"{name}/{offset}", example.label, image))
                if example.labels is not None:
                    combinations[example.label] = example.labels
            check_count(file, len(splits[split]) - before, counts.get(name))
    metadata = map(tree.files.get, (*tfds.METADATA_FILES, *index_files(shards)))
    if combinations:
        return _multi_label(tree, splits, combinations, stated).having_read(*metadata)
    classes = settle_classes(tree.place, synsets, label_base, stated)
    reason = f"it has TFRecord shards; labels start at {classes.base}, as {classes.reason}"
    return from_numbers(reason, splits, classes.names, classes.base).having_read(*metadata)


def _multi_label(
    tree: Tree, splits: dict[str, list[Sample]], combinations: dict[int, tuple[int, ...]], stated: Classes | None
) -> Source:
    if stated is None:
        raise lost_class_names(tree.place)
    each = {
        split: [sample._replace(label=label) for sample in samples for label in combinations[sample.label]]
        for split, samples in splits.items()
    }
    source = from_numbers("it has multi-label shards that `prepare` wrote", each, stated.names, stated.base)
    return gather_labels(source, {split: [(it.name, it.file) for it in splits[split]] for split in splits}, tree.place)
