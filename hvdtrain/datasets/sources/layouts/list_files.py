"""Reads list files: Caffe's train.txt and val.txt with `path label` lines, or a CSV of paths and labels."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from hvdtrain.datasets.files import AbsentFile
from hvdtrain.datasets.left_out import LeftOut
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.shards.names import SPLIT_WORDS, TRAIN, VALIDATION, choose_splits
from hvdtrain.datasets.sources.class_names import class_key
from hvdtrain.datasets.sources.finder import Finder
from hvdtrain.datasets.sources.joining import join
from hvdtrain.datasets.sources.layouts.class_folders import has_classes, read_folders, split_folders
from hvdtrain.datasets.sources.layouts.list_labels import folder_of, to_multi_label_source, to_source
from hvdtrain.datasets.sources.layouts.list_rows import ImageList, Row, read_list
from hvdtrain.datasets.sources.layouts.list_table import NoImageList
from hvdtrain.datasets.sources.naming import (
    LIST_FOLDER,
    TEST,
    group_by_split,
    is_placeholder,
    split_in,
    split_kind,
    split_named,
)
from hvdtrain.datasets.sources.readings import Doubt, FlagDoubt, Reading, outright
from hvdtrain.datasets.sources.source import Source
from hvdtrain.datasets.sources.trees import LIST_SUFFIX, Tree
from hvdtrain.errors import InputError

_SPLIT_LIST = re.compile(rf"(?:{SPLIT_WORDS})(?:[-_ ]?(?:list|labels|map))?{LIST_SUFFIX}", re.IGNORECASE)
_LABEL_TABLE = re.compile(r"labels\.[ct]sv", re.IGNORECASE)
_TABLE = re.compile(r"(?!.*submission).*\.[ct]sv|labels\.txt", re.IGNORECASE)
_CLASS_LISTS = ("synsets.txt", "classes.txt")

Lists = dict[str, ImageList]  # keyed by the list's name in the tree


def read(tree: Tree, label_base: int | None) -> Source | None:
    folders = {} if tree.given_list or tree.given_split else split_folders(tree)
    with_classes = {word: folder for word, folder in folders.items() if has_classes(tree, folder)}
    as_folders = outright(tree.place, choose_splits(with_classes))
    names, certain = _candidates(tree, folders.values(), bool(with_classes))
    is_meant = tree.given_list or tree.given_split or any(tree.given_columns)
    if not certain and with_classes and not is_meant:
        # Class folders need no table of labels, and Imagenette's table holds labels that are wrong on purpose.
        tables = _read_lists(tree, list(filter(_LABEL_TABLE.fullmatch, names)), certain=False)
        _refuse_labels_against_folders(tree, tables, as_folders)
        lacking = {TRAIN, VALIDATION} - choose_splits(with_classes).keys()
        names = [name for name in names if split_in(name)]
        if lacking.isdisjoint(choose_splits(group_by_split(names))):
            return None
    lists = _read_lists(tree, names, certain)
    if not (splits := choose_splits(_rows_by_word(lists))):
        return None
    if not is_meant and (not certain or any(found.recognised for found in lists.values())):
        _refuse_labels_against_folders(tree, lists, as_folders or outright(tree.place, {TRAIN: ""}))
    source = _source(tree, lists, splits, label_base)
    if unlisted := {split: folder for split, folder in choose_splits(with_classes).items() if split not in splits}:
        try:
            return join(read_folders(tree, unlisted), source, tree.place)
        except InputError as error:
            raise Doubt(str(error), [as_folders, source.reading]) from error
    return source


def read_multi_label(tree: Tree, label_base: int | None) -> Source | None:
    """Reads the lists as multi-label data. The user must ask for this layout, so folders never count as classes."""
    folders = {} if tree.given_list or tree.given_split else split_folders(tree)
    lists = _read_lists(tree, *_candidates(tree, folders.values(), is_in_classes=False), multi_label=True)
    splits = choose_splits(_rows_by_word(lists))
    return _source(tree, lists, splits, label_base, multi_label=True) if splits else None


def _candidates(tree: Tree, split_homes: Collection[str], is_in_classes: bool) -> tuple[list[str], bool]:
    """Returns the files that may be lists, and whether their names make it certain that they should be used."""
    if tree.given_list:
        return [tree.given_list], True
    texts = [name for name in tree.files if name.lower().endswith((".txt", ".csv", ".tsv"))]
    top = [name for name in texts if "/" not in name]
    if tree.given_split and sum(not is_placeholder(folder) for folder in tree.image_folders()) > 1:
        return [], False  # the user named a folder of classes, and not a list inside it
    if named := [name for name in top if _SPLIT_LIST.fullmatch(name)]:
        has_train = TRAIN in choose_splits(group_by_split(named))
        return named + [name for name in top if name.lower().startswith("trainval.") and not has_train], True
    if (named := [name for name in top if _LABEL_TABLE.fullmatch(name)]) and not is_in_classes:
        return named, True
    found = []
    for name in texts:
        folder, base = posixpath.split(name)
        if not folder or LIST_FOLDER.fullmatch(folder):
            found += [name] if _TABLE.fullmatch(base) or split_in(base) else []
        elif folder in split_homes or split_named(folder):  # here each image may have a .txt file of its own
            found += [name] if _TABLE.fullmatch(base) or _SPLIT_LIST.fullmatch(base) else []
    return found, False


def _read_lists(tree: Tree, names: list[str], certain: bool, multi_label: bool = False) -> Lists:
    finder = Finder(tree)
    lists = {}
    for name in names:
        split = split_in(name) or tree.given_split or TRAIN
        try:
            lists[name] = read_list(name, tree.files[name], finder, split, tree.given_columns, multi_label)
        except (NoImageList, FlagDoubt) as error:
            # These errors are often harmless: a test list may have no images or no labels, and a CSV with an arbitrary
            # name may be about something else.
            is_meant = certain or isinstance(error, FlagDoubt)
            if (is_meant and split != TEST) or (len(names) == 1 and (is_meant or any(tree.given_columns))):
                raise
    # If one list leaves a column unused, that column cannot hold another list's labels. The other list is dropped as
    # having no labels.
    passed_over = {title for found in lists.values() for title in found.unused}
    lists = {name: found for name, found in lists.items() if not (found.used & passed_over and split_in(name))}
    if not certain:  # in an unrelated table, a single number may happen to match an image's name
        lists = {name: found for name, found in lists.items() if len(found.rows) > 1}
    labelled = {name for name, found in lists.items() if any(row.label for row in found.rows)}
    for name in lists.keys() - labelled:
        in_classes = not labelled and len(set(map(folder_of, lists[name].rows))) > 1
        tells_splits = split_in(name) or any(row.split for row in lists[name].rows)
        is_needed = certain and (split_in(name) != TEST or tree.given_list)
        if not is_needed and not (in_classes and tells_splits):
            del lists[name]
    groups = group_by_split(lists)
    for group in groups.values():
        # Several lists for one split are combined only if no image is in two of them and they are not numbered folds.
        files = [file for name in group for file in {row.found.file for row in lists[name].rows}]
        if len(group) > 1 and (len(set(files)) < len(files) or not all(map(_TABLE.fullmatch, group))):
            raise Doubt(f"{tree.place}: has several lists for a split ({some_of(group)}).", _readings(tree, lists))
    return {name: lists[name] for group in groups.values() for name in group}


def _readings(tree: Tree, names: Collection[str]) -> list[Reading]:
    """Returns the possible readings of these lists, each of which uses one list per split."""
    chosen = choose_splits(group_by_split(sorted(names)))
    numbers = range(max(map(len, chosen.values()), default=0))
    return [outright(tree.place, {split: it[n % len(it)] for split, it in chosen.items()}) for n in numbers]


def _rows_by_word(lists: Lists) -> dict[str, list[Row]]:
    by_word: dict[str, list[Row]] = defaultdict(list)
    for name, found in lists.items():
        own_word = split_in(name)
        by_folder = {} if own_word else _splits_of_folders(found.rows)
        for row in found.rows:
            by_word[row.split or own_word or by_folder.get(row.found.name.partition("/")[0], TRAIN)].append(row)
    for word, rows in by_word.items():
        # If a split has its own folder, a file of the same name in another split's folder is not the listed image.
        homes = {row.found.split for row in rows}
        own = {split_kind(word)} & homes or ({VALIDATION, TEST} & homes if split_kind(word) != TRAIN else set())
        if own:
            cause = "does not exist in the folder of its split; if another is meant, list its whole path"
            rows[:] = [row if row.found.split in (None, *own) else row.without_image(cause) for row in rows]
    return by_word


def _splits_of_folders(rows: list[Row]) -> dict[str, str]:
    """Maps top folders to splits, for a single list that covers both train/ and val/ but has no split column."""
    pairs = {(row.found.name.partition("/")[0], row.label) for row in rows if "/" in row.found.name}
    words = {folder: word for folder, _ in pairs if (word := split_named(folder))}
    folders = {folder for folder, _ in pairs}
    return words if len(pairs) > len(folders) == len(words) > 1 else {}


def _source(
    tree: Tree, lists: Lists, splits: dict[str, list[Row]], label_base: int | None, multi_label: bool = False
) -> Source:
    listed_in = {row.listed_in for rows in splits.values() for row in rows}
    used = sorted(name for name in lists if tree.files[name] in listed_in)
    beside = (posixpath.join(folder, name) for folder in (posixpath.dirname(used[0]), "") for name in _CLASS_LISTS)
    class_list = next((tree.files[name] for name in beside if name in tree.files), None)
    source = (to_multi_label_source if multi_label else to_source)(
        f"{some_of(used)} gives paths and labels", splits, class_list, label_base
    )
    absent = [row.path for rows in splits.values() for row in rows if isinstance(row.found.file, AbsentFile)]
    if absent:
        source.notes.append(f"{len(absent):,} listed files do not exist: {some_of(absent, 3)}.")
    for name in used:
        _, _, unused, lines, title = lists[name]
        if title:
            source.notes.append(f"the column `{title}` of {name} is taken for the labels.")
        if unused:
            source.left_out.append(LeftOut(name, 0, f"these columns are not used: {some_of(it[:40] for it in unused)}"))
        if lines:
            source.left_out.append(LeftOut(name, 0, f"{len(lines):,} lines, from line {lines[0]}, name no image"))
    readings = _readings(tree, used)
    return replace(source, reading=readings[0] if len(readings) == 1 else ()).having_read(*listed_in)


def _refuse_labels_against_folders(tree: Tree, lists: Lists, as_folders: Reading) -> None:
    """Raises Doubt if a table's labels disagree with the class folders that hold its images.

    A table beside class folders may be about something else, such as who took each picture.
    """
    for name, found in lists.items():
        pairs = {
            (class_key(posixpath.basename(folder_of(row))), class_key(row.label)) for row in found.rows if row.label
        }
        folders = {folder for folder, _ in pairs}
        are_places = all(map(split_in, folders)) or any(not f or is_placeholder(f) or split_named(f) for f in folders)
        agree = len(pairs) == len(folders) == len({label for _, label in pairs})
        if len(folders) > 1 and not are_places and not agree:
            raise Doubt(
                f"{tree.place}: the classes may be the folders ({some_of(folders, 3)}), or the labels in {name} "
                f"({some_of({label for _, label in pairs}, 3)}).",
                [(*as_folders, "--layout", "class-folders"), *_readings(tree, lists)[:1]],
            )
