"""A reader for each data set layout. A reader returns None if the tree does not have its layout."""

from collections.abc import Callable

from hvdtrain.datasets import label_sets
from hvdtrain.datasets.sources.layouts import (
    cifar,
    class_folders,
    cub,
    idx,
    imagenet_tars,
    kaggle,
    list_files,
    parquet,
    records,
    tag_folders,
    tiny_imagenet,
    webdataset,
)
from hvdtrain.datasets.sources.source import Source
from hvdtrain.datasets.sources.trees import Tree

Reader = Callable[[Tree, int | None], Source | None]  # the second argument is --label_base


def _read_multi_label(tree: Tree, label_base: int | None) -> Source | None:
    return list_files.read_multi_label(tree, label_base) or tag_folders.read(tree, label_base)


# The readers are tried in this order. Layouts with more distinctive features come first.
LAYOUTS: dict[str, Reader] = {
    "tfds": records.read_tfds,
    "inception": records.read_inception,
    "imagenet-tars": imagenet_tars.read,
    "kaggle": kaggle.read,
    "tiny-imagenet": tiny_imagenet.read,
    "cub": cub.read,
    "parquet": parquet.read,
    "idx": idx.read,
    "cifar": cifar.read,
    "webdataset": webdataset.read,
    "list-files": list_files.read,
    "class-folders": class_folders.read,
    "leaf-folders": class_folders.read_leaves,  # only via --layout: class-folders matches the same trees
    label_sets.LAYOUT: _read_multi_label,  # only via --layout: list-files and class-folders match the same trees
}
