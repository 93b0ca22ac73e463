"""Sanity checks that look for signs that a source has been misread."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from hvdtrain.datasets import label_sets
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.accounting import HELD_OUT, missing_split
from hvdtrain.datasets.sources.naming import is_placeholder, means_no_label, split_named
from hvdtrain.datasets.sources.source import Source

_LARGE_SHARE = 0.25
_FEW_STRAY_IMAGES = 2
_MANY_CLASSES = 10
_SPLITS = (TRAIN, VALIDATION)  # the `LeftOut.path` values for rows that are marked as having no label
_ALSO_THINGS = ("train", "valid")  # split names that may also be classes: a vehicle, and the opposite of invalid
# Matches several labels in one name, but not single names such as `tench, Tinca tinca` or `Pepper,_bell`.
_SEVERAL_LABELS = re.compile(r"[^|;][|;].|[^\W\d],[^\W_]|^\[.*,|^\d+(?: \d+)+$")


@dataclass(frozen=True)
class Concern:
    text: str
    refuses: bool = False  # the source is refused, unless the user has said how to read it
    spoils_validation: bool = False  # the source is refused even if the user has said how to read it
    other_layout: str | None = None  # a layout that the user may have meant instead


def concerns(source: Source) -> Iterator[Concern]:
    yield from _about_left_out(source)
    if source.label_base is None:
        yield from _about_names(source)
        if source.layout == "list-files":
            yield from _about_listed_names(source)
    if source.label_sets is not None:
        if max(map(len, source.label_sets)) == 1 == min(map(len, source.label_sets)):
            yield Concern(f"every image has exactly one label, which trains better without --layout {source.layout}.")
        if joined := [name for name in source.class_names if _SEVERAL_LABELS.search(name)]:
            yield Concern(f"{some_of(joined, 3)} is read as one class. Separate all labels by the same mark.")
    if len(source.class_names) == 1 and source.label_base is None:
        yield Concern(f"all its images would be of one class, {source.class_names[0]}.", refuses=True)
    elif len({sample.label for samples in source.splits.values() for sample in samples}) == 1:
        yield Concern("all its images have the same label.")
    if len(source.splits) > 1:
        yield from _about_splits(source)


def _about_left_out(source: Source) -> Iterator[Concern]:
    parts = [part for part in source.left_out if part.images and part.why != HELD_OUT and part.path not in _SPLITS]
    lost = sum(part.images for part in parts)
    total = lost + sum(map(len, source.splits.values()))
    if lost:
        yield Concern(
            f"this reading leaves out {lost:,} of its {total:,} images, such as {parts[0]}.",
            refuses=lost > max(_FEW_STRAY_IMAGES, _LARGE_SHARE * total),
        )
    for part in source.left_out:
        if split := missing_split(part, source):
            yield Concern(f"this reading has no {split} split, and leaves out {part.path}.", refuses=True)


def _about_names(source: Source) -> Iterator[Concern]:
    names = source.class_names
    if splits := [name for name in names if split_named(name)]:
        is_a_thing = len(splits) == 1 and splits[0].lower() in _ALSO_THINGS
        yield Concern(
            f"{some_of(splits)} is read as a class, not as a split.", refuses=len(source.splits) == 1 and not is_a_thing
        )
    if places := [name for name in names if is_placeholder(name)]:
        yield Concern(
            f"{some_of(places)} is read as a class, but sounds like a place where images are kept.",
            refuses=2 * len(places) >= len(names),
        )
    if unlabelled := list(filter(means_no_label, names)):
        yield Concern(
            f"{some_of(unlabelled)} is read as a class, but labelling tools put images with no label there. If it is "
            "no class, take it out of the set.",
            refuses=True,
        )
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"[-_\s]+", "", name).lower()].append(name)
    if twins := [" and ".join(group) for key, group in alike.items() if len(group) > 1 and len(key) > 1]:
        yield Concern(f"these are read as different classes: {some_of(twins, 3)}. Rename them if they are one.")


def _about_listed_names(source: Source) -> Iterator[Concern]:
    names = source.class_names
    if _MANY_CLASSES < len(source.splits.get(TRAIN, ())) <= len(names):
        yield Concern("it has as many classes as images, so its labels may be captions or IDs.", refuses=True)
    parts = {name: re.split(r",? ", name) for name in names}
    uses = Counter(part for words in parts.values() for part in set(words))
    marked = [name for name in names if _SEVERAL_LABELS.search(name)]
    combined = [name for name, words in parts.items() if len(words) > 1 and all(uses[word] > 1 for word in words)]
    if marked or 4 * len(combined) > len(names):
        yield Concern(
            f"labels such as {(marked or combined)[0]!r} look like several in one. Every combination is read as a "
            f"class of its own, unless you give --layout {label_sets.LAYOUT}.",
            other_layout=label_sets.LAYOUT,
            refuses=bool(marked) or any("," in name for name in combined),
        )


def _about_splits(source: Source) -> Iterator[Concern]:
    train = source.splits[TRAIN]
    validation = source.splits[VALIDATION]
    trained = {label for sample in train for label in source.classes_of(sample)}
    unknown = [own for own in map(source.classes_of, validation) if own and trained.isdisjoint(own)]
    if 2 * len(unknown) > len(validation):
        yield Concern(
            f"{len(unknown):,} of {len(validation):,} validation images are of classes that train lacks "
            f"({some_of({source.class_names[own[0]] for own in unknown}, 3)}; train has "
            f"{some_of((source.class_names[label] for label in trained), 3)}).",
            refuses=True,
            spoils_validation=len(unknown) == len(validation),
        )
    held = {sample.file for sample in validation}
    if shared := {sample.file for sample in train if sample.file in held}:
        leaks = len(shared) > _LARGE_SHARE * len(held)
        yield Concern(
            f"{len(shared):,} of {len(held):,} validation images are the very files that train uses, such as "
            f"{min(map(str, shared))}. Is the folder of one split missing?",
            refuses=leaks,
            spoils_validation=leaks,
        )
