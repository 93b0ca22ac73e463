"""Reads CUB-200 and NABirds: images/<class>/, with images.txt and train_test_split.txt joined on the image ID."""

from hvdtrain.datasets.files import AbsentFile, File
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.source import Source, from_class_names
from hvdtrain.datasets.sources.trees import Tree, normal_name
from hvdtrain.errors import InputError

_SPLITS = {"1": TRAIN, "0": VALIDATION}


def read(tree: Tree, label_base: int | None) -> Source | None:
    paths = tree.files.get("images.txt")
    marks = tree.files.get("train_test_split.txt")
    if not (paths and marks):
        return None
    mark_of = _by_id(marks)
    splits: dict[str, list[tuple[str, str, File]]] = {TRAIN: [], VALIDATION: []}
    for image_id, path in _by_id(paths).items():
        if (mark := mark_of.get(image_id, "")) not in _SPLITS:
            raise InputError(f"{marks}: has no 0 or 1 for the image {image_id}. Download it again.")
        name = normal_name(f"images/{path}")
        file = tree.files.get(name) or AbsentFile(f"{tree.place}/{name}", "does not exist")
        splits[_SPLITS[mark]].append((name, name.split("/")[-2], file))
    classes = (class_name for samples in splits.values() for _, class_name, _ in samples)
    reason = "train_test_split.txt divides the class folders in images/"
    return from_class_names(reason, splits, classes).having_read(paths, marks)


def _by_id(file: File) -> dict[str, str]:
    rows = (line.split(None, 1) for line in file.text().split("\n"))
    return {row[0]: "".join(row[1:]).strip() for row in rows if row}
