"""ILSVRC/Data/CLS-LOC/{train/<wnid>,val} with LOC_val_solution.csv."""

from hvdtrain.datasets.layouts.imagenet_tars import train_images, validation_images
from hvdtrain.datasets.layouts.synsets import label_by_number, listed_wnids, wnids_by_number
from hvdtrain.datasets.shard_names import TRAIN, VALIDATION
from hvdtrain.datasets.sources import Source, from_class_names
from hvdtrain.datasets.trees import Tree


def read(tree: Tree, label_base: int | None) -> Source | None:
    if not (solution := tree.one(r"LOC_val_solution\.csv")):
        return None
    wnids = wnids_by_number(solution)
    train = train_images(tree)
    splits = {TRAIN: train, VALIDATION: label_by_number(validation_images(tree), wnids, solution)}
    mapping = tree.one(r"LOC_synset_mapping\.txt")
    classes = listed_wnids(mapping) if mapping else [*wnids.values(), *(wnid for _, wnid, _ in train)]
    return from_class_names("it has LOC_val_solution.csv", splits, classes, [])
