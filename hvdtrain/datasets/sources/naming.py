"""What the name of a file or folder says about its part in a data set."""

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
    """The last split that a path mentions, as in `seg_train` or `valset`, spelt as `choose_splits` knows it."""
    spaced = _CAMEL_HUMP.sub(" ", path).lower()
    words = _SPLIT_INSIDE.findall(re.sub(r"train[-_ ]val", "trainval", spaced))
    return _SYNONYMS.get(words[-1], words[-1]) if words else None


def split_named(name: str) -> str | None:
    """Only for a name that says nothing else: `test` and `training_set`, but not `test_tube`."""
    return split_in(name) if _SPLIT_ALONE.fullmatch(name.lower()) else None


def split_kind(word: str | None) -> str | None:
    """`val` and `validation` are one split, but not the same as `test`."""
    if word == TEST:
        return TEST
    return next((split for split, words in SPLIT_SPELLINGS.items() if word in words), None)


def group_by_split(names: Iterable[str]) -> dict[str, list[str]]:
    """Files that name no split are for training, unless others say that they are."""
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
    """A name for where pictures are kept, not for what they show."""
    return _PLACEHOLDER.fullmatch(name) is not None


def is_unlabelled(folder: str) -> bool:
    return _UNLABELLED.fullmatch(folder) is not None


def means_no_label(name: str) -> bool:
    """Whether labelling tools keep images with no label under this name, as CVAT does in no_label/."""
    return _NO_LABEL.fullmatch(name) is not None


def is_held_out(name: str) -> bool:
    """A part that data sets ship for something other than training and validation."""
    return split_in(name) == TEST or is_unlabelled(name)
