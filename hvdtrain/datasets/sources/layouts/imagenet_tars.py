"""Reads ILSVRC2012's train tar, validation tar and devkit. Each of them may be absent, packed or unpacked."""

import io
import re

from hvdtrain.datasets.files import File
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.layouts.synsets import WNID, no_label
from hvdtrain.datasets.sources.source import Source, from_class_names
from hvdtrain.datasets.sources.trees import ARCHIVE_SUFFIX, Tree, archive_tree, open_tree
from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra

_TRAIN_TAR = rf"ILSVRC\d+_img_train{ARCHIVE_SUFFIX}"
_VALIDATION_TAR = rf"ILSVRC\d+_img_val{ARCHIVE_SUFFIX}"
_CLASS_TAR = rf"{WNID}\.tar"
_VALIDATION_IMAGE = r"ILSVRC\d+_val_\d+\.\w+"
_GROUND_TRUTH = r"ILSVRC\d+_validation_ground_truth\.txt"


def read(tree: Tree, label_base: int | None) -> Source | None:
    packed = tree.one(f"{_TRAIN_TAR}|{_VALIDATION_TAR}|{_CLASS_TAR}")
    flat = any(re.fullmatch(_VALIDATION_IMAGE, name) for name in tree.files) and not tree.one(r"[^/]*\.(?:txt|csv)")
    devkit = _find_devkit(tree, look_beside=bool(packed or flat))
    if not devkit and (not (packed or flat) or tree.one(r"LOC_val_solution\.csv")):
        return None
    train = train_images(tree)
    validation = validation_images(tree)
    if not devkit:
        if validation:
            raise InputError(
                f"{tree.place}: ImageNet's validation images have no labels without the devkit. "
                "Put ILSVRC2012_devkit_t12.tar.gz beside them."
            )
        return from_class_names("it has a tar for each synset", {TRAIN: train}, (wnid for _, wnid, _ in train))
    if not (train or validation):
        return None
    meta, truth = devkit
    wnid_of_id = _leaf_synsets(meta)
    splits = {TRAIN: train, VALIDATION: _label_by_number(validation, truth, wnid_of_id)}
    return from_class_names("it has ILSVRC's images and devkit", splits, wnid_of_id.values()).having_read(meta, truth)


def train_images(tree: Tree) -> list[tuple[str, str, File]]:
    packed = tree.one(_TRAIN_TAR)
    tree = archive_tree(packed) if packed else tree
    samples = []
    for name, archive in tree.matching(_CLASS_TAR).items():
        wnid = name.rpartition("/")[2].partition(".")[0]
        samples += [(f"{wnid}/{inner}", wnid, file) for inner, file in archive_tree(archive).images().items()]
    loose = _images(tree, rf"{WNID}/[^/]+" if packed else rf"train/{WNID}/[^/]+")
    unpacked = [(name, name.split("/")[-2], file) for name, file in loose.items()]
    in_tars = {wnid for _, wnid, _ in samples}
    return samples + [sample for sample in unpacked if sample[1] not in in_tars]


def validation_images(tree: Tree) -> dict[str, File]:
    if packed := tree.one(_VALIDATION_TAR):
        return archive_tree(packed).images()
    return {name: file for name, file in _images(tree, _VALIDATION_IMAGE).items() if "train" not in name.split("/")}


def _images(tree: Tree, pattern: str) -> dict[str, File]:
    return Tree(tree.place, tree.matching(pattern), []).images()


def _find_devkit(tree: Tree, look_beside: bool) -> tuple[File, File] | None:
    trees = [tree, *map(archive_tree, tree.matching(rf"[^/]*devkit_t12{ARCHIVE_SUFFIX}").values())]
    if look_beside and tree.origin:
        trees += map(open_tree, sorted(tree.origin.absolute().parent.glob("ILSVRC*_devkit_t12*")))
    for candidate in trees:
        if (meta := candidate.one(r"meta\.mat")) and (truth := candidate.one(_GROUND_TRUTH)):
            return meta, truth
    return None


def _leaf_synsets(meta: File) -> dict[int, str]:
    require_extra("formats", "scipy", f"Reading {meta}")
    from scipy.io import loadmat

    content = meta.read()
    try:
        synsets = loadmat(io.BytesIO(content), squeeze_me=True)["synsets"].ravel()
        return {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets if row["num_children"] == 0}
    except Exception as error:  # scipy raises many kinds of exception for corrupt data
        raise InputError(f"{meta}: is not ILSVRC2012's meta.mat ({error}). Download the devkit again.") from error


def _label_by_number(images: dict[str, File], truth: File, wnid_of_id: dict[int, str]) -> list[tuple[str, str, File]]:
    """Labels the validation images from the devkit's ground truth file.

    Line k has the devkit's class ID for the image with the number k in its name. That ID is unrelated to the class's
    index.
    """
    wnids = {}
    for number, line in enumerate(truth.text().strip().split("\n"), 1):
        word = line.strip()
        if not word.isdecimal() or int(word) not in wnid_of_id:
            raise InputError(
                f"{truth}, line {number}: {word[:40]!r} is no class ID of meta.mat. Use the devkit's file."
            )
        wnids[number] = wnid_of_id[int(word)]
    samples = []
    for name, file in images.items():
        if not (match := re.search(r"_(\d{1,9})\.\w+$", name)) or int(match[1]) not in wnids:
            raise no_label(truth, file)
        samples.append((name, wnids[int(match[1])], file))
    return samples
