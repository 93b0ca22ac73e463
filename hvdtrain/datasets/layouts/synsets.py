"""Text files that give WordNet IDs. IDs are found by their shape, so any separator, quoting or heading will do."""

import re

from hvdtrain.datasets.files import File
from hvdtrain.errors import InputError

WNID = r"n\d{8}"
_WNID = re.compile(rf"(?<![a-z0-9]){WNID}(?![a-z0-9_])", re.IGNORECASE)


def listed_wnids(file: File) -> list[str]:
    wnids = [match[0].lower() for _, line in _lines(file) if (match := _WNID.search(line))]
    if not wnids:
        raise InputError(f"{file}: lists no WordNet IDs such as n01440764. Copy it again.")
    return wnids


def wnids_by_number(file: File) -> dict[int, str]:
    """Reads lines that have a name such as val_17.JPEG or ILSVRC2012_val_00000017, and that image's ID."""
    wnids: dict[int, str] = {}
    for line_number, line in _lines(file):
        if (number := image_number(line)) is None:
            continue
        if not (wnid := _WNID.search(line)):
            raise InputError(f"{file}, line {line_number}: has no WordNet ID such as n01440764. Correct the line.")
        if wnids.setdefault(number, wnid[0].lower()) != wnid[0].lower():
            raise InputError(
                f"{file}, line {line_number}: gives image {number} the class {wnid[0]}, but an earlier line gave it "
                f"{wnids[number]}. Remove one of them."
            )
    return wnids


def label_by_number(images: dict[str, File], wnids: dict[int, str], labels: File) -> list[tuple[str, str, File]]:
    """Goes by the number in each image's name, never by the order of the files."""
    samples = []
    for name, file in images.items():
        number = image_number(name.rpartition("/")[2])
        if number is None or number not in wnids:
            raise InputError(f"{labels}: has no label for {file}. Copy it again, or remove the image.")
        samples.append((name, wnids[number], file))
    return samples


def image_number(text: str) -> int | None:
    match = re.search(r"val_(\d{1,9})(?!\d)", text, re.IGNORECASE)
    return int(match[1]) if match else None


def _lines(file: File) -> list[tuple[int, str]]:
    return [(number, line) for number, line in enumerate(file.text().split("\n"), 1) if not line.startswith("#")]
