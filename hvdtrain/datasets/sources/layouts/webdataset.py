"""Reads WebDataset tar shards, where <key>.cls or a field of <key>.json holds the label of the image <key>.jpg."""

import json
import re
from collections import defaultdict
from contextlib import suppress

from hvdtrain.datasets.files import File
from hvdtrain.datasets.shards.names import TRAIN, choose_splits
from hvdtrain.datasets.sources.naming import TEST, group_by_split, split_in
from hvdtrain.datasets.sources.source import Sample, Source, from_class_names, from_numbers
from hvdtrain.datasets.sources.trees import ARCHIVE_SUFFIX, Tree, archive_tree, has_image_suffix
from hvdtrain.errors import InputError

_NUMBER = re.compile(r"-?\d{1,18}")

Labelled = list[tuple[str, str, File]]  # name, label and file


def read(tree: Tree, label_base: int | None) -> Source | None:
    field = tree.given_columns.label_column
    by_word: dict[str, Labelled] = defaultdict(list)
    archives = tree.matching(rf"[^/]*{ARCHIVE_SUFFIX}")
    # An ordinary archive of folders may also have a .json beside each image, and its folders may be its splits. It must
    # not be mistaken for a shard.
    is_shard = tree.one(r"[^/]*\.cls") or len(tree.top_folders()) == 0
    if not archives and tree.origin and tree.origin.is_file() and is_shard and (files := _label_files(tree, field)):
        by_word[split_in(tree.origin.name) or TRAIN] = _samples("", tree, files, field)
    word_of = {name: word for word, names in group_by_split(archives).items() for name in names}
    for name, archive in archives.items():
        if name.lower().endswith(".zip") or name not in word_of:
            continue
        shard = archive_tree(archive)
        files = _label_files(shard, field)
        if not by_word and not files and word_of[name] != TEST:
            return None
        if files or word_of[name] != TEST:
            by_word[word_of[name]] += _samples(f"{name}/", shard, files, field)
    if not by_word:
        return None
    reason = "its tars pair images with their labels"
    splits = choose_splits(by_word)
    labels = {label for samples in splits.values() for _, label, _ in samples}
    if all(map(_NUMBER.fullmatch, labels)):
        numbered = {split: [Sample(name, int(label), file) for name, label, file in it] for split, it in splits.items()}
        return from_numbers(reason, numbered, label_base=label_base)
    for _, label, file in (sample for samples in splits.values() for sample in samples):
        if label.startswith("-") and _NUMBER.fullmatch(label):
            raise InputError(f"{file}: has the label {label}, where others have names. Write the shard again.")
    return from_class_names(reason, splits, labels)


def _label_files(shard: Tree, field: str | None) -> dict[str, File]:
    if not field and (files := shard.matching(r"[^/]*\.cls")):
        return files
    files = shard.matching(r"[^/]*\.json")
    images = {_key(name) for name in shard.files if has_image_suffix(name)}
    paired = {name: file for name, file in files.items() if _key(name) in images}
    return paired if paired and _field(next(iter(paired.values())), field) is not None else {}


def _samples(prefix: str, shard: Tree, label_files: dict[str, File], field: str | None) -> Labelled:
    labels = {_key(name): _label(name, file, field) for name, file in label_files.items()}
    images: dict[str, tuple[str, File]] = {}
    for name, file in shard.files.items():
        if has_image_suffix(name) and images.setdefault(_key(name), (name, file))[0] != name:
            raise InputError(f"{file}: is a second image for the key {_key(name)}. Write the shard with one a key.")
    if unpaired := labels.keys() ^ images.keys():
        raise InputError(
            f"{shard.place}: the key {min(unpaired)} lacks its image or its .cls or .json label. Write the shard again."
        )
    return [(prefix + name, labels[key], file) for key, (name, file) in images.items()]


def _key(name: str) -> str:
    """Returns the path without its extension, which is everything from the first dot of the file's name."""
    return re.sub(r"\.[^/]*$", "", name)


def _label(name: str, file: File, field: str | None) -> str:
    if name.lower().endswith(".json"):
        if type(value := _field(file, field)) not in (int, str) or value == "":
            raise InputError(
                f"{file}: its `{field or 'label'}` is not a whole number or a name. Write the shard again."
            )
        return str(value)
    if not _NUMBER.fullmatch(text := file.text().strip()):
        raise InputError(f"{file}: holds {text[:40]!r}, not a whole number. Write the shard again.")
    return text


def _field(file: File, field: str | None) -> object:
    with suppress(ValueError, AttributeError, RecursionError):
        return json.loads(file.read()).get(field or "label")
    return None
