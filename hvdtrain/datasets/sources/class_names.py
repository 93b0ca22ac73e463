"""Decides which spellings of a name refer to the same class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

_INVISIBLE = re.compile("[\0\u00ad\u200b\u2060\ufeff]")
# Matches words of two letters or more. A single letter keeps its case, because `A` and `a` are different classes in
# handwriting data.
_WORD = re.compile(r"[^\W\d_]{2,}")
_FULL_STOP = re.compile(r"(?<=[^\W\d_]{2})\.$")
_FROM_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}  # as East Asian keyboards type ASCII


def class_key(name: str) -> str:
    """Returns a key that is equal for names that differ only in how they were typed.

    That covers case, whitespace, the encoding of accents, full-width letters and a final full stop."""
    plain = " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", name)).split())
    return _WORD.sub(lambda word: word[0].lower(), _FULL_STOP.sub("", plain.translate(_FROM_FULL_WIDTH)))


def unify_spellings(groups: Iterable[Counter[str]]) -> dict[str, str]:
    """Maps each name to the commonest spelling of its class in the first group (split) that has it."""
    by_key: dict[str, str] = {}
    unified: dict[str, str] = {}
    for counts in groups:
        earlier = {key.lower(): name for key, name in by_key.items()}
        keys = {name: class_key(name) for name in sorted(counts, key=lambda name: (-counts[name], name))}
        here = Counter(key.lower() for key in set(keys.values()))
        for name, key in keys.items():
            spelling = earlier.get(key.lower(), name) if here[key.lower()] == 1 else name
            unified[name] = by_key.setdefault(key, spelling)
    return unified


def merged_spellings(unified: Mapping[str, str]) -> list[str]:
    return [f"{name!r} as {spelling!r}" for name, spelling in unified.items() if name != spelling]
