"""train/<wnid>/images/, val/images/ and val/val_annotations.txt."""

from hvdtrain.datasets.layouts.synsets import label_by_number, listed_wnids, wnids_by_number
from hvdtrain.datasets.shard_names import TRAIN, VALIDATION
from hvdtrain.datasets.sources import Source, from_class_names
from hvdtrain.datasets.trees import Tree


def read(tree: Tree, label_base: int | None) -> Source | None:
    if not (annotations := tree.files.get("val/val_annotations.txt")):
        return None
    wnids = wnids_by_number(annotations)
    images = tree.images()
    train = [(name, name.split("/")[1], file) for name, file in images.items() if name.startswith("train/")]
    validation = {name: file for name, file in images.items() if name.startswith("val/")}
    splits = {TRAIN: train, VALIDATION: label_by_number(validation, wnids, annotations)}
    listed = tree.files.get("wnids.txt")
    classes = listed_wnids(listed) if listed else [*wnids.values(), *(wnid for _, wnid, _ in train)]
    return from_class_names("it has val/val_annotations.txt", splits, classes, [])
