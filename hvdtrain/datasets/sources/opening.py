"""Opens the source that the user gave: recognises its layout, lists its unused parts, and checks it."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hvdtrain.datasets.files import forget_open_files
from hvdtrain.datasets.label_sets import LAYOUT as MULTI_LABEL
from hvdtrain.datasets.left_out import LeftOut
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION, choose_splits
from hvdtrain.datasets.sources.accounting import unused_parts
from hvdtrain.datasets.sources.checks import Concern, concerns
from hvdtrain.datasets.sources.column_names import UNNAMED, ColumnNames
from hvdtrain.datasets.sources.joining import join
from hvdtrain.datasets.sources.layouts import LAYOUTS
from hvdtrain.datasets.sources.layouts.tag_folders import images_in_several_classes
from hvdtrain.datasets.sources.naming import split_in, split_kind
from hvdtrain.datasets.sources.readings import Doubt, FlagDoubt, Reading, as_word, outright
from hvdtrain.datasets.sources.source import Sample, Source
from hvdtrain.datasets.sources.trees import ARCHIVE_SUFFIX, Tree, open_tree
from hvdtrain.errors import InputError
from hvdtrain.strategy.table import UNLABELLED

Given = Path | Mapping[str, Path]  # a whole source, or a folder, archive or list for each split


def open_source(
    given: Given, layout: str | None = None, label_base: int | None = None, columns: ColumnNames = UNNAMED
) -> Source:
    """Lists and labels the images, without decoding any."""
    forget_open_files()
    if columns.label_column and columns.class_columns:
        raise InputError("give either --label_column or --class_columns.")
    try:
        if isinstance(given, Path):
            return _open_whole(given, layout, label_base, columns)
        return _open_splits(given, layout, label_base, columns)
    except Doubt as doubt:
        raise Doubt(doubt.cause, (_completed(it, doubt, given, layout, columns) for it in doubt.readings)) from doubt


def with_unlabelled(source: Source | None, path: Path) -> Source:
    """Adds every image in a folder or an archive, at any depth, as the split that has no labels."""
    if not (images := open_tree(path).images()):
        raise InputError(f"--unlabelled {path}: holds no images. Check the path.")
    source = source or Source("--unlabelled says so", [], {}, layout=UNLABELLED)
    return replace(source, splits=source.splits | {UNLABELLED: [Sample(name, -1, it) for name, it in images.items()]})


def _completed(reading: Reading, doubt: Doubt, given: Given, layout: str | None, columns: ColumnNames) -> Reading:
    """Adds the user's own arguments to a suggested reading, so that the suggested command runs unchanged."""
    is_about_flags = isinstance(doubt, FlagDoubt)
    if "--layout" not in reading and layout and (is_about_flags or layout == MULTI_LABEL):
        reading = (*reading, "--layout", layout)
    return (*(_words_for(given) if is_about_flags else ()), *reading, *columns.flags())


def _words_for(given: Given) -> Reading:
    if isinstance(given, Path):
        return (as_word(given),)
    return tuple(word for split in sorted(given) for word in (f"--{split}", as_word(given[split])))


def _open_whole(given: Path, layout: str | None, label_base: int | None, columns: ColumnNames) -> Source:
    whole = replace(open_tree(given), given_columns=columns)
    source, tree = _recognise(whole, layout, label_base)
    _refuse_idle_columns([source], columns, given)
    source = replace(source, left_out=_largest_first([*unused_parts(whole, source), *source.left_out]))
    source = replace(source, reading=source.reading or (as_word(given), "--layout", source.layout))
    return _checked(source, given, layout, None if layout or whole.given_list else tree)


def _open_splits(paths: Mapping[str, Path], layout: str | None, label_base: int | None, columns: ColumnNames) -> Source:
    # The paths are made absolute, so that a file that is in both splits is recognised as the same file.
    trees = {
        split: replace(open_tree(paths[split].absolute()), given_split=split, given_columns=columns)
        for split in sorted(paths)
    }
    parts = [_only(split, _recognise(tree, layout, label_base)[0], tree) for split, tree in trees.items()]
    _refuse_idle_columns(parts, columns, paths)
    source = join(parts[0], parts[1], _place(paths)) if len(parts) > 1 else parts[0]
    unused = [
        replace(part, path=f"{tree.place}/{part.path}")
        for tree in trees.values()
        for part in unused_parts(tree, source)
    ]
    return _checked(replace(source, left_out=_largest_first([*unused, *source.left_out])), paths, layout, None)


def _place(given: Given) -> str:
    return str(given) if isinstance(given, Path) else " and ".join(dict.fromkeys(map(str, given.values())))


def _refuse_idle_columns(parts: Sequence[Source], columns: ColumnNames, given: Given) -> None:
    takers = ("list-files", MULTI_LABEL, *(() if columns.class_columns else ("parquet", "webdataset")))
    if any(columns) and not any(part.layout in takers for part in parts):
        raise InputError(
            f"{_place(given)}: is read as {parts[0].layout}, and has no list with the columns of "
            f"{shlex.join(columns.flags())}. Give the list itself, or leave that out."
        )


def _only(split: str, source: Source, tree: Tree) -> Source:
    samples = source.splits[split] if split in source.splits else next(iter(source.splits.values()))
    return replace(source, splits={split: samples}, reading=(f"--{split}", str(tree.origin)))


def _recognise(whole: Tree, layout: str | None, label_base: int | None) -> tuple[Source, Tree]:
    """Reads the tree with the first layout that fits. Returns the source and the subtree in which it was found."""
    # If the user named a list file, that list is used, whatever else is beside it.
    names = [layout] if layout else ["list-files"] if whole.given_list else list(LAYOUTS)
    tree = whole
    while True:
        for name in names:
            if source := _read(name, tree, label_base, recognised=len(names) > 1):
                return _without_empty_splits(replace(source, layout=name), tree), tree
        if len(wrappers := tree.image_folders() or tree.top_folders()) != 1:
            raise _unknown(whole, tree, layout)
        tree = tree.under(wrappers[0])


def _read(layout: str, tree: Tree, label_base: int | None, recognised: bool) -> Source | None:
    try:
        return LAYOUTS[layout](tree, label_base)
    except InputError as error:
        if not recognised or isinstance(error, Doubt):
            raise
        raise InputError(f"{error} (Read as {layout}; --layout chooses another.)") from error


def _without_empty_splits(source: Source, tree: Tree) -> Source:
    splits = {split: source.splits[split] for split in sorted(source.splits) if source.splits[split]}
    if not splits:
        raise InputError(f"{tree.place}: looks like {source.layout} ({source.reason}), but holds no labelled images.")
    return replace(source, splits=splits)


def _unknown(whole: Tree, tree: Tree, layout: str | None) -> InputError:
    held = some_of({name.partition("/")[0] for name in (*whole.files, *whole.folders)})
    fix = (
        f"The images in {tree.place} are not in class folders, and no list that can be read gives their labels. Sort "
        "them into folders, or add labels.csv with the columns `file` and `label`."
        if tree.images()
        else f"Give the folder or archive that holds train/ and val/, or one of: {', '.join(LAYOUTS)}."
    )
    if layout == "webdataset" or tree.matching(r"[^/]*\d\.(?:tar|tgz|tar\.gz)"):
        fix += " Tar shards need a <key>.cls for each image, or a <key>.json with `label` or the --label_column."
    cause = f"{whole.origin}: is not a data set in {'the layout ' + layout if layout else 'a known layout'}."
    return Doubt(f"{cause} It holds {held}. {fix}", [_by_names(tree)] if not tree.given_split else [])


def _checked(source: Source, given: Given, layout: str | None, guessed_in: Tree | None) -> Source:
    """Returns the source with its concerns added as notes, or raises an error for a serious concern.

    `guessed_in` is the tree in which the layout was guessed. It is None if the user has said how to read the source,
    and most concerns are then only warnings.
    """
    place = _place(given)
    if source.label_sets is not None and len(source.class_names) < 2:
        raise InputError(
            f"{place}: has one class ({some_of(source.class_names)}), and multi-label data needs two. For a yes or no, "
            "give the other images a label too, and leave out --layout."
        )
    found = [*concerns(source), *_about_copies_in_classes(source)]
    for concern in found:
        if concern.spoils_validation:
            train_alone = (*source.reading[:2], *(() if source.label_sets is None else ("--layout", source.layout)))
            raise Doubt(f"{place}: {concern.text}", [train_alone] if source.reading[0] == "--train" else [])
    for concern in found:
        if concern.refuses and concern.other_layout and not layout:  # naming the splits does not resolve this
            raise FlagDoubt(
                f"{place}: {concern.text}", [("--layout", it) for it in (concern.other_layout, source.layout)]
            )
        if concern.refuses and guessed_in:
            raise Doubt(f"{place}: {concern.text}", [source.reading, *_other_readings(source, guessed_in)])
    return replace(source, notes=[*source.notes, *(concern.text for concern in found)])


def _about_copies_in_classes(source: Source) -> Iterator[Concern]:
    if source.layout == "class-folders" and (groups := images_in_several_classes(source)):
        yield Concern(
            f"{len(groups):,} images lie in several classes, with the same name and bytes: "
            f"{some_of((sample.name for sample in groups[0]), 3)}. They may have several labels, or be "
            "copied by mistake.",
            refuses=True,
            other_layout=MULTI_LABEL,
        )


def _other_readings(source: Source, tree: Tree) -> Iterator[Reading]:
    yield _by_names(tree)
    folders = tree.image_folders()
    unused = {part.path.rstrip("/").rpartition("/")[2] for part in source.left_out if part.images}
    idle = [folder for folder in folders if folder in unused]
    sorted_folders = [folder for folder in idle[:3] or folders[:3] if len(tree.under(folder).image_folders()) > 1]
    for folder in sorted_folders:
        if inner_splits := _by_names(tree.under(folder)):
            yield inner_splits
        elif split_kind(split_in(folder)) in (TRAIN, None):
            yield outright(tree.place, {TRAIN: folder})
        if idle and VALIDATION not in source.splits and source.reading[0] == "--train":
            yield source.reading + outright(tree.place, {VALIDATION: folder})
    if len(idle) > len(sorted_folders) and len(folders) > 1:
        yield (*outright(tree.place, {TRAIN: ""}), "--layout", "class-folders")


def _by_names(tree: Tree) -> Reading:
    """Returns the reading that uses the archives and the folders of classes that are named after a split."""
    names = [name for name in tree.files if "/" not in name and re.search(f"{ARCHIVE_SUFFIX}$", name, re.IGNORECASE)]
    names += [folder for folder in tree.image_folders() if split_in(folder) and tree.under(folder).image_folders()]
    return outright(tree.place, choose_splits({word: name for name in names if (word := split_in(name))}))


def _largest_first(parts: Sequence[LeftOut]) -> list[LeftOut]:
    return sorted(dict.fromkeys(parts), key=lambda part: -part.images)
