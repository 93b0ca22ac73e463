"""Reads Tiny ImageNet: train/<wnid>/images/, val/images/ and val/val_annotations.txt."""

from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.layouts.synsets import label_by_name, listed_wnids
from hvdtrain.datasets.sources.source import Source, from_class_names
from hvdtrain.datasets.sources.trees import Tree


def read(tree: Tree, label_base: int | None) -> Source | None:
    if not (annotations := tree.files.get("val/val_annotations.txt")):
        return None
    images = tree.images()
    train = [(name, name.split("/")[1], file) for name, file in images.items() if name.startswith("train/")]
    validation = label_by_name({name: images[name] for name in images if name.startswith("val/")}, annotations)
    listed = tree.files.get("wnids.txt")
    classes = (listed and listed_wnids(listed)) or [wnid for _, wnid, _ in train or validation]
    splits = {TRAIN: train, VALIDATION: validation}
    return from_class_names("it has val/val_annotations.txt", splits, classes).having_read(annotations, listed)
