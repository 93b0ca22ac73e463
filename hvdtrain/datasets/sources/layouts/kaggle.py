"""Reads Kaggle's ImageNet: ILSVRC/Data/CLS-LOC/{train/<wnid>,val} with LOC_val_solution.csv."""

import re

from hvdtrain.datasets.files import DiskFile, File
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.layouts.imagenet_tars import train_images, validation_images
from hvdtrain.datasets.sources.layouts.synsets import label_by_name, listed_wnids
from hvdtrain.datasets.sources.source import Source, from_class_names
from hvdtrain.datasets.sources.trees import Tree
from hvdtrain.errors import InputError

_SOLUTION = "LOC_val_solution.csv"
_MAPPING = "LOC_synset_mapping.txt"


def read(tree: Tree, label_base: int | None) -> Source | None:
    if not (solution := _find(tree, _SOLUTION)):
        if tree.one(r"CLS-LOC/val/ILSVRC\w+\.JPEG"):
            raise InputError(f"{tree.place}: Kaggle's validation images have no labels without {_SOLUTION}. Add it.")
        return None
    train = train_images(tree)
    splits = {TRAIN: train, VALIDATION: label_by_name(validation_images(tree), solution)}
    mapping = _find(tree, _MAPPING)
    classes = (mapping and listed_wnids(mapping)) or [*listed_wnids(solution), *(wnid for _, wnid, _ in train)]
    return from_class_names(f"{_SOLUTION} labels its validation images", splits, classes).having_read(solution, mapping)


def _find(tree: Tree, name: str) -> File | None:
    """Returns the named file from the tree, or from beside ILSVRC/ if the source is that folder or is inside it."""
    origin = tree.origin.absolute() if tree.origin else None
    above = [path.parent / name for path in (origin, *origin.parents) if path.name == "ILSVRC"] if origin else []
    return tree.one(re.escape(name)) or next((DiskFile(str(path)) for path in above if path.exists()), None)
