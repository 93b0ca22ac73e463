"""Interprets the labels in records written by other tools: where their numbering starts, and their class names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hvdtrain.datasets.imagenet import IMAGENET_CLASSES, imagenet_synsets
from hvdtrain.errors import InputError

MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    base: int  # the stored label of the first class
    reason: str  # how `base` was determined


def settle_classes(
    folder: object,
    synsets: Mapping[str, Mapping[int, str]],
    label_base: int | None,
    stated: Classes | None = None,
) -> Classes:
    """Returns the class names and the label base (the stored label of the first class) for a folder of records.

    For each split, `synsets` maps every stored label to its synset or "". `stated` holds the classes that the folder's
    metadata lists, if any.
    """
    named = _merge(folder, synsets)
    low = min(named)
    high = max(named)
    if label_base is not None:
        base = label_base
        reason = "--label_base says so"
    else:
        base, reason = (stated.base, stated.reason) if stated else _infer_base(folder, named)
    if low < base:
        raise InputError(f"{folder}: holds the label {low}, so labels cannot start at {base}. Use --label_base 0.")
    known = stated.names if stated else ()
    if known and high - base >= len(known):
        raise InputError(f"{folder}: holds the label {high}, but its metadata lists {len(known)} classes. Correct it.")
    if not known and len(named) <= high - base and _fit_imagenet(named, base):  # a subset of ImageNet, with gaps
        known = imagenet_synsets()
    names = known or tuple(named.get(label) or str(label - base) for label in range(base, high + 1))
    return Classes(names, base, reason)


def numbered_classes(count: int) -> Sequence[str]:
    return [str(number) for number in range(count)]


def _infer_base(folder: object, named: Mapping[int, str]) -> tuple[int, str]:
    low = min(named)
    high = max(named)
    if low == 0:
        return 0, "the label 0 occurs"
    if _fit_imagenet(named, 1):
        return 1, "each of its ImageNet synsets has its position plus 1"
    if _fit_imagenet(named, 0):
        return 0, "each of its ImageNet synsets has its position"
    if high == IMAGENET_CLASSES:
        return 1, f"the labels end at {high}"
    if len(named) == high and all(named.values()):
        return 1, f"its {high} synsets have the labels 1 to {high}"
    # Labels 1 to 999 are ambiguous: they may be ImageNet without its first class, or without its last class.
    if len(named) == high and high not in (1, IMAGENET_CLASSES - 1):
        return 1, f"every label from 1 to {high} occurs, and 0 does not"
    raise InputError(
        f"{folder}: its labels run from {low} to {high}, and nothing says whether the first class is 0 or 1. "
        "Give --label_base 0 or --label_base 1."
    )


def _fit_imagenet(named: Mapping[int, str], base: int) -> bool:
    expected = dict(enumerate(imagenet_synsets(), base))
    return all(expected.get(label) == synset for label, synset in named.items())


def _merge(folder: object, synsets: Mapping[str, Mapping[int, str]]) -> dict[int, str]:
    """Merges the label maps of all splits, and raises InputError if they conflict.

    With conflicting label maps, training would run without an error, but the validation scores would be worthless.
    """
    named: dict[int, str] = {}
    label_of: dict[str, int] = {}
    for split, labels in synsets.items():
        for label, synset in labels.items():
            named[label] = named.get(label) or synset
            if synset and named[label] != synset:
                clash = f"the label {label} is {synset} in {split}, but {named[label]} elsewhere"
            elif synset and label_of.setdefault(synset, label) != label:
                clash = f"{synset} has the label {label} in {split}, but {label_of[synset]} elsewhere"
            else:
                continue
            raise InputError(f"{folder}: {clash}. Write all shards again with one label map.")
    return named
