"""Recognises TFRecord shards and their splits by file name, and detects missing shards."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from hvdtrain.datasets.paths import some_of
from hvdtrain.errors import InputError
from hvdtrain.strategy.table import UNLABELLED

TRAIN = "train"
VALIDATION = "validation"
# The spellings are in order of preference, so `test` is used only if there is no validation split.
SPLIT_SPELLINGS = {TRAIN: ("train", "training"), VALIDATION: ("validation", "val", "valid", "test")}
SPLIT_WORDS = "|".join(word for words in SPLIT_SPELLINGS.values() for word in words)

_SHARD = re.compile(
    rf"(?:(?:{SPLIT_WORDS})/)?(?:[^/.][^/]*[-_])?({SPLIT_WORDS})"
    r"(?:(?:\.tfrecords?)?[-_]\d+(?:-of-\d+)?(?:\.tfrec(?:ords?)?)?|\.tfrec(?:ords?)?)",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d{1,6})(\D.*)?")

Found = TypeVar("Found")


def choose_splits(by_word: Mapping[str, Found]) -> dict[str, Found]:
    """Returns the entries for `train` and `validation` from a mapping keyed by a source's lower-case split names."""
    spelt = {split: [word for word in words if word in by_word] for split, words in SPLIT_SPELLINGS.items()}
    return {split: by_word[words[0]] for split, words in spelt.items() if words}


def find_shards(names: Iterable[str]) -> dict[str, list[str]]:
    by_word = defaultdict(list)
    for name in names:
        if match := _SHARD.fullmatch(name):
            by_word[match[1].lower()].append(name)
    return {split: sorted(group) for split, group in choose_splits(by_word).items()}


def is_shard(name: str) -> bool:
    return bool(_SHARD.fullmatch(name) or re.fullmatch(rf"{UNLABELLED}-\d+-of-\d+", name))


def is_tfds(shard_name: str) -> bool:
    return re.search(r"-\w+\.tfrecord-\d+-of-\d+$", shard_name) is not None


def missing_shard(shard: object) -> InputError:
    return InputError(f"{shard}: the shard is missing. Copy it again, or prepare the set again.")


def missing_shards(folder: object, names: Sequence[str]) -> list[InputError]:
    """Returns an error for each gap in a series of names such as train-00003-of-01024, numbered from 0 or from 1."""
    matches = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    series = {f"{match[1]}*-of-{match[3]}" for match in matches}
    if len(series) > 1:
        return [InputError(f"{folder}: mixes shards of several sets ({some_of(series)}). Keep one of them.")]
    if not matches:
        return []
    stem, digits, total, _ = matches[0].groups()
    suffix = "".join(re.findall(r"\.\w+$", matches[0][4] or ""))
    numbers = {int(match[2]) for match in matches}
    first = int(0 not in numbers and int(total) in numbers)
    absent = (number for number in range(first, first + int(total)) if number not in numbers)
    return [missing_shard(f"{folder}/{stem}{number:0{len(digits)}}-of-{total}{suffix}") for number in absent]
