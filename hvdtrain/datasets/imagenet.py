"""ILSVRC2012's classes, and the ways in which people name them. Classes are numbered in the order of WordNet IDs."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

IMAGENET_CLASSES = 1000
_SUBSET_LETTERS = ("A", "R")
_LEADING_SYNSET = re.compile(r"n\d{8}(?!\d)")  # words may follow, as in n02085620-Chihuahua


class _Class(NamedTuple):
    synset: str
    subsets: str
    english: str  # synonyms, separated by commas

    @property
    def short_english(self) -> str:
        return self.english.partition(",")[0]


@functools.cache
def imagenet_synsets() -> tuple[str, ...]:
    """Returns the WordNet IDs in the order of the class numbers."""
    return tuple(it.synset for it in _classes())


def imagenet_subsets() -> dict[str, set[int]]:
    """Returns the class numbers of each test set whose paper scores a model over that set's classes only."""
    return {
        f"ImageNet-{letter}": {number for number, it in enumerate(_classes()) if letter in it.subsets}
        for letter in _SUBSET_LETTERS
    }


def possible_numbers(names: Sequence[str]) -> list[list[int]]:
    """Returns the ImageNet class numbers that each name could mean: none, one, or two for a word such as "crane"."""
    if _is_in_imagenets_order(names):
        return [[number] for number in range(IMAGENET_CLASSES)]
    return [_meanings(name) for name in names]


def display_name(name: str) -> str:
    """Returns the English name for an ImageNet WordNet ID, and any other name unchanged."""
    numbers = _meanings(name) if _LEADING_SYNSET.fullmatch(name) else []
    return _classes()[numbers[0]].short_english if numbers else name


def plain_spelling(name: str) -> str:
    """Normalises case and separators, so "Great white shark", "great_white_shark" and "great-white-shark" match."""
    return re.sub(r"(?<=\w)[\s_,-]+(?=\w)", " ", name.casefold().strip())


def _is_in_imagenets_order(names: Sequence[str]) -> bool:
    """Returns whether `names` is the complete list of ImageNet's classes, in the standard order.

    In a complete list, position distinguishes classes that share a name. A name may also have a suffix, like Hugging
    Face's "crane2".
    """
    return len(names) == IMAGENET_CLASSES and all(
        number in meanings if (meanings := _meanings(name)) else _extends(name, _classes()[number].short_english)
        for number, name in enumerate(names)
    )


def _extends(name: str, start: str) -> bool:
    return plain_spelling(name).startswith(plain_spelling(start))


def _meanings(name: str) -> list[int]:
    synset = _LEADING_SYNSET.match(name)
    return _numbers_by_spelling().get(synset[0] if synset else plain_spelling(name), [])


@functools.cache
def _numbers_by_spelling() -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, it in enumerate(_classes()):
        for spelling in {it.synset, plain_spelling(it.english), plain_spelling(it.short_english)}:
            numbers.setdefault(spelling, []).append(number)
    return numbers


@functools.cache
def _classes() -> list[_Class]:
    lines = Path(__file__).with_name("imagenet_classes.txt").read_text("ascii").splitlines()
    return [_Class(*line.split("\t")) for line in lines if not line.startswith("#")]
