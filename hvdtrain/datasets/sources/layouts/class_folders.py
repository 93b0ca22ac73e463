"""Reads a folder for each class: train/<class>/ with val/, validation/ or test/, or the class folders alone."""

import itertools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from hvdtrain.datasets.files import File
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION, choose_splits
from hvdtrain.datasets.sources.naming import TEST, is_placeholder, split_in, split_kind, split_named
from hvdtrain.datasets.sources.readings import Doubt, outright
from hvdtrain.datasets.sources.source import Source, from_class_names
from hvdtrain.datasets.sources.trees import Tree
from hvdtrain.errors import InputError


def read(tree: Tree, label_base: int | None) -> Source | None:
    if not (folders := _class_parents(tree)):
        return None
    source = read_folders(tree, folders)
    if not tree.given_split:
        _refuse_other_readings(tree, folders, source)
    if mixed := [name for name, inner in _inner_folders(source, folders).items() if len(inner) > 1]:
        source.notes.append(f"the folders inside {some_of(mixed, 3)} are not classes of their own.")
    return source


def read_leaves(tree: Tree, label_base: int | None) -> Source | None:
    """Reads nested class folders, such as a/abbey/ or Aves/2912/. An image's class is the whole path of its folder."""
    folders = _class_parents(tree)
    return read_folders(tree, folders, posixpath.dirname) if folders else None


def _top_folder(name: str) -> str:
    return name.partition("/")[0]


def read_folders(tree: Tree, folders: Mapping[str, str], class_of: Callable[[str], str] = _top_folder) -> Source:
    """Reads a source from class folders. `folders` maps each split to the folder that holds its class folders."""
    splits: dict[str, list[tuple[str, str, File]]] = {}
    classes: set[str] = set()
    for split, folder in folders.items():
        part, prefix = (tree.under(folder), f"{folder}/") if folder else (tree, "")
        holders = set(part.image_folders())
        splits[split] = [
            (prefix + name, class_of(name), file)
            for name, file in part.images().items()
            if "/" in name and _top_folder(name) in holders
        ]
        classes.update(class_name for _, class_name, _ in splits[split])
        # An empty folder still counts as a class, so that later classes keep their numbers.
        if folder or tree.given_split:
            classes.update(set(part.top_folders()) - set(map(_top_folder, part.files)))
    found = " and ".join(f"{folder}/" for folder in folders.values() if folder) or "it"
    source = from_class_names(f"the images in {found} lie in a folder for each class", splits, classes)
    return replace(source, reading=outright(tree.place, folders))


def split_folders(tree: Tree) -> dict[str, str]:
    """Returns the folders that are named after a split, keyed by the split's word, such as `val`.

    If such a folder only wraps another folder, the inner folder that holds the images is returned.
    """
    holders = tree.image_folders()
    by_word = defaultdict(list)
    for folder in holders:
        if word := split_in(folder):
            by_word[word].append(folder)
    # A folder such as seg_train may be a class or a wrapper. It counts as a split only if it contains classes and
    # another split is beside it.
    in_pairs = len(set(map(split_kind, by_word))) > 1
    chosen = {}
    for word, names in by_word.items():
        plain = [name for name in names if name.lower() == word] or [name for name in names if split_named(name)]
        if len(candidates := plain or (names if in_pairs else [])) == 1:
            chosen[word] = _past_wrappers(tree, candidates[0])
    return chosen


def has_classes(tree: Tree, folder: str) -> bool:
    inner = tree.under(folder).image_folders()
    return len(inner) > 1 or not all(map(is_placeholder, inner))


def _past_wrappers(tree: Tree, folder: str) -> str:
    """Descends through wrapper folders, and returns the folder that holds the classes.

    Unzipping can nest a folder inside another of the same name, and some data sets use train/images/<class>/.
    """
    while len(inner := tree.under(folder).image_folders()) == 1:
        is_double = inner[0].lower() == posixpath.basename(folder).lower()
        is_no_class = is_placeholder(inner[0]) or split_named(inner[0])
        if not is_double and not (is_no_class and tree.under(f"{folder}/{inner[0]}").image_folders()):
            break
        folder = f"{folder}/{inner[0]}"
    return folder


def _class_parents(tree: Tree) -> dict[str, str]:
    """Returns each split's parent folder of class folders, or an empty dict if this level of the tree has none."""
    holders = tree.image_folders()
    if tree.given_split:
        is_wrapper = len(holders) == 1 and (is_placeholder(holders[0]) or tree.under(holders[0]).image_folders())
        return {tree.given_split: ""} if holders and not is_wrapper else {}
    named = split_folders(tree)
    with_classes = {word: folder for word, folder in named.items() if has_classes(tree, folder)}
    if not with_classes and not (named and all(map(split_in, holders))):
        return {TRAIN: ""} if len(holders) > 1 else {}
    for word, folder in named.items():
        if word not in with_classes and word != TEST:
            raise InputError(
                f"{tree.place}/{folder}: its images are not in class folders, and no list that can be read gives "
                f"their labels. Sort them into folders, or add {word}.txt with `path class` lines (for ImageNet: the "
                "devkit)."
            )
    return choose_splits(with_classes)


def _refuse_other_readings(tree: Tree, folders: Mapping[str, str], source: Source) -> None:
    as_classes = outright(tree.place, {TRAIN: ""})
    if "" in folders.values():
        _refuse_nested_sets(tree, source)
        _refuse_parents_of_classes(tree, source, _inner_folders(source, folders))
    else:
        others = [name for name in tree.image_folders() if not (split_in(name) or is_placeholder(name))]
        if len(tree.image_folders()) - len(others) == 1 and len(others) > 1:
            raise Doubt(
                f"{tree.place}: {some_of(folders.values())} may be a split, or a class beside {some_of(others, 3)}.",
                [source.reading, as_classes],
            )
    if groups := _grouped_classes(source, folders):
        raise Doubt(
            f"{tree.place}: the classes may be the folders such as {source.class_names[0]}, or those inside them "
            f"such as {min(groups)}.",
            [source.reading, (*source.reading, "--layout", "leaf-folders")],
        )


def _refuse_nested_sets(tree: Tree, source: Source) -> None:
    """Raises Doubt if the tree holds data sets further down, so that their folders are not mistaken for classes."""
    sets: dict[str, dict[str, str]] = defaultdict(dict)
    for folder in sorted(_leaves(source, {TRAIN: ""}, TRAIN)):
        parts = folder.split("/")
        for depth, name in enumerate(parts[1:], 1):
            if word := split_named(name):
                sets["/".join(parts[:depth])][word] = "/".join(parts[: depth + 1])
                break
    if sets:
        inner = [choose_splits(found) for found in sets.values()][:10]
        raise Doubt(
            f"{tree.place}: has a data set further down, or splits inside its classes, in {some_of(sets, 3)}.",
            [
                *(outright(tree.place, found) for found in inner if has_classes(tree, min(found.values()))),
                source.reading,
            ],
        )


def _refuse_parents_of_classes(tree: Tree, source: Source, inner: Mapping[str, set[str]]) -> None:
    """Raises Doubt if the supposed class folders seem to contain the real classes.

    Splits or domains, whatever their names, contain the same subfolders as each other. A nested copy of the data set
    contains subfolders with the names of its classes.
    """
    uses = Counter(
        name for names in (*inner.values(), source.class_names) for name in names if not is_placeholder(name)
    )
    if parents := [name for name in sorted(inner) if sum(uses[folder] > 1 for folder in inner[name]) > 1]:
        pairs = itertools.permutations(parents, 2) if len(parents) == 2 else []
        raise Doubt(
            f"{tree.place}: the classes may be its folders, or those inside {some_of(parents, 3)} "
            f"({some_of(inner[parents[0]], 3)}).",
            [
                source.reading,
                *(outright(tree.place, {TRAIN: train, VALIDATION: validation}) for train, validation in pairs),
                *(outright(tree.place, {TRAIN: parent}) for parent in parents),
            ],
        )


def _inner_folders(source: Source, folders: Mapping[str, str]) -> dict[str, set[str]]:
    """Returns the names of the subfolders of each class folder that has any."""
    inner = defaultdict(set)
    for split in source.splits:
        for leaf in _leaves(source, folders, split):
            if "/" in leaf:
                inner[_top_folder(leaf)].add(leaf.split("/")[1])
    return inner


def _leaves(source: Source, folders: Mapping[str, str], split: str) -> set[str]:
    """Returns the folders that directly contain the split's images, as paths that start at the class folder."""
    paths = {sample.name.rpartition("/")[0] for sample in source.splits[split]}
    return {path.removeprefix(folders[split]).lstrip("/") for path in paths}


def _grouped_classes(source: Source, folders: Mapping[str, str]) -> set[str]:
    """Returns the folders inside the class folders if they also look like classes, or else an empty set."""
    leaves = {split: _leaves(source, folders, split) for split in source.splits}
    first = leaves[min(leaves)]
    if not all("/" in leaf for leaf in first) or len(first) <= len(source.class_names):
        return set()
    # Folders for years or cameras repeat in each class, and folders for patients or videos differ between splits.
    # Neither kind is a class.
    repeat = len({leaf.partition("/")[2] for leaf in first}) < len(first)
    return set() if repeat or first.isdisjoint(leaves.get(VALIDATION, first)) else first
