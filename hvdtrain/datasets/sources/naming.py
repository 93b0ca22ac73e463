"""Infers the role of a file or folder in a data set from its name."""

import re
from collections import defaultdict
from collections.abc import Iterable

from hvdtrain.datasets.shards.names import SPLIT_SPELLINGS, SPLIT_WORDS, TRAIN

TEST = "test"
LIST_FOLDER = re.compile(r"meta(data)?|labels?|annotations?|anno|lists?|splits?|image_?sets|csvs?", re.IGNORECASE)

_SYNONYMS = {"trainval": TRAIN, "testing": TEST, "eval": "val", "evaluation": "val", "dev": "val"}
_FILLER = r"(?:data)?sets?|data|images?|imgs?|split"
_SPLIT = rf"({SPLIT_WORDS}|{'|'.join(_SYNONYMS)})"
_SPLIT_INSIDE = re.compile(rf"(?<![a-z]){_SPLIT}(?:{_FILLER})?(?![a-z])")
_SPLIT_ALONE = re.compile(rf"{_SPLIT}(?:[-_ ]?(?:{_FILLER}))?")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_UNLABELLED = re.compile(
    rf"(?:[a-z]+_)?(?:pred(?:ict(?:ions?)?)?|unlabell?ed|unsup(?:ervised)?)(?:[-_ ]?(?:{_FILLER}))?", re.IGNORECASE
)
_NO_LABEL = re.compile(r"no[-_ ]?(?:label|tag)s?|un(?:labell?ed|tagged|sorted|annotated|categori[sz]ed)", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"(?:(?:jpeg)?images?|imgs?|photos|pictures|data(?:set)?|annotations|labels|masks)(?:[-_ ]?\d+)?|jpe?g|png"
    r"|(?:part|batch|fold|shard|chunk)[-_ ]?\d+",
    re.IGNORECASE,
)


def split_in(path: str) -> str | None:
    """Returns the last split that a path mentions, as in `seg_train` or `valset`, spelt as `choose_splits` expects."""
    spaced = _CAMEL_HUMP.sub(" ", path).lower()
    words = _SPLIT_INSIDE.findall(re.sub(r"train[-_ ]val", "trainval", spaced))
    return _SYNONYMS.get(words[-1], words[-1]) if words else None


def split_named(name: str) -> str | None:
    """Returns the split if the name means only that split: `test` and `training_set` do, but `test_tube` does not."""
    return split_in(name) if _SPLIT_ALONE.fullmatch(name.lower()) else None


def split_kind(word: str | None) -> str | None:
    """Returns the split that a word stands for. `val` and `validation` are one split, and `test` is another."""
    if word == TEST:
        return TEST
    return next((split for split, words in SPLIT_SPELLINGS.items() if word in words), None)


def group_by_split(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups files by the split in their names.

    Files that name no split count as training files, unless other files are named as training files.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    unnamed = []
    for name in names:
        if word := split_in(name):
            groups[word].append(name)
        else:
            unnamed.append(name)
    if unnamed and TRAIN not in map(split_kind, groups):
        groups[TRAIN] = unnamed
    return dict(groups)


def is_placeholder(name: str) -> bool:
    """Returns whether a name says where pictures are kept, as `images` does, and not what they show."""
    return _PLACEHOLDER.fullmatch(name) is not None


def is_unlabelled(folder: str) -> bool:
    return _UNLABELLED.fullmatch(folder) is not None


def means_no_label(name: str) -> bool:
    """Returns whether labelling tools keep unlabelled images under this name, as CVAT does in no_label/."""
    return _NO_LABEL.fullmatch(name) is not None


def is_held_out(name: str) -> bool:
    """Returns whether the name is that of a test or unlabelled part, which is not for training or validation."""
    return split_in(name) == TEST or is_unlabelled(name)
