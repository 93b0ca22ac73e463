"""Reads text files of WordNet IDs. IDs are found by pattern, so any separator, quoting or heading is accepted."""

import re
from collections.abc import Iterator, Mapping

from hvdtrain.datasets.files import File
from hvdtrain.errors import InputError

WNID = r"n\d+"


def listed_wnids(file: File) -> list[str]:
    """Returns the first WordNet ID of each line that has one."""
    return [wnid for _, words in _lines(file) if (wnid := _first_wnid(words))]


def label_by_name(images: Mapping[str, File], labels: File) -> list[tuple[str, str, File]]:
    """Labels the images from a file whose lines have an image's name, with or without extension, then its class."""
    stems = set(map(_stem, images))
    classes: dict[str, str] = {}
    for number, words in _lines(labels):
        if (at := next((at for at, word in enumerate(words) if _stem(word) in stems), None)) is None:
            continue
        following = [word for word in words[at + 1 : at + 2] if not word.isdecimal()]  # a number is a box coordinate
        if not (wnid := _first_wnid(words) or "".join(following)):
            raise InputError(f"{labels}, line {number}: has no WordNet ID such as n01440764. Correct the line.")
        if (earlier := classes.setdefault(_stem(words[at]), wnid)) != wnid:
            raise InputError(
                f"{labels}, line {number}: gives {words[at]} the class {wnid}, but an earlier line gave it {earlier}. "
                "Remove one of them."
            )
    for name, file in images.items():
        if _stem(name) not in classes:
            raise no_label(labels, file)
    return [(name, classes[_stem(name)], file) for name, file in images.items()]


def no_label(labels: File, image: File) -> InputError:
    return InputError(f"{labels}: has no label for {image}. Copy it again, or remove the image.")


def _first_wnid(words: list[str]) -> str | None:
    return next((word.lower() for word in words if re.fullmatch(WNID, word, re.IGNORECASE)), None)


def _stem(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0].lower()


def _lines(file: File) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(file.text().split("\n"), 1):
        if not line.startswith("#"):
            yield number, re.findall(r"""[^\s,;|"'=]+""", line)
