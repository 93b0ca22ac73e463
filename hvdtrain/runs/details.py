"""Reads and writes a model's error analysis, which `eval --details` produces and a run keeps in `details/`.

The CSV files are for people. details.json is for the report. It holds everything except the full list of mistakes, and
keeps names exactly as they are.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.atomic import write_atomically
from hvdtrain.csv_text import csv_text
from hvdtrain.datasets.imagenet import display_name
from hvdtrain.errors import InputError
from hvdtrain.version import VERSION

FORMAT_VERSION = 1
DOCUMENT = "details.json"
_TABLES = ("classes.csv", "confusion.csv", "calibration.csv", "mistakes.csv")


class ClassScores(NamedTuple):
    """The metrics of one class. A ratio is None if its denominator is zero."""

    name: str
    images: int
    predicted: int  # how many images the model assigned to this class
    correct: int
    precision: float | None
    recall: float | None
    f1: float | None
    average_precision: float | None = None  # only for multi-label data


class Confusion(NamedTuple):
    """A non-zero cell of the confusion matrix, which may be on the diagonal."""

    actual: int  # an index into `Details.classes`
    predicted: int
    images: int


class CalibrationBin(NamedTuple):
    """The predictions whose confidence is above `low` and at most `high`. Empty bins are omitted."""

    low: float
    high: float
    answers: int
    confidence: float
    accuracy: float


class Mistake(NamedTuple):
    source: str  # the image's name in the source that `prepare` read
    record: int  # the image's index in the split
    actual: str  # several classes are joined by "; "
    predicted: str
    confidence: float | None  # the confidence in the wrong prediction; None if the outputs were NaN
    thumbnail: bytes | None = None  # a JPEG


@dataclass(frozen=True)
class Details:
    step: int | None  # None for pretrained weights
    scores: dict[str, Any]  # as `eval --json` prints them
    classes: list[ClassScores]  # all of the model's classes, in label order
    confusions: list[Confusion]  # the largest first
    calibration: list[CalibrationBin]
    calibration_error: float | None  # the mean gap between confidence and accuracy, weighted by bin size
    mistake_count: int
    worst_mistakes: list[Mistake]  # the most confident first, with thumbnails unless the data is synthetic


def refuse_foreign_files(folder: Path) -> None:
    """Raises if `folder` has files that hvdtrain did not write and would overwrite, such as a user's classes.csv."""
    if _document(folder) is None and (taken := [name for name in (DOCUMENT, *_TABLES) if (folder / name).exists()]):
        raise InputError(f"{folder}: holds {', '.join(taken)}, which hvdtrain did not write and would overwrite.")


def write_details(folder: Path, details: Details, mistakes: Sequence[Mistake]) -> None:
    """Writes the details into `folder`, and raises OSError if that fails.

    Until the last write, details.json only marks the folder as hvdtrain's and as unfinished.
    """
    refuse_foreign_files(folder)
    folder.mkdir(parents=True, exist_ok=True)
    mark = {"format": FORMAT_VERSION, "hvdtrain": VERSION}
    write_atomically(folder / DOCUMENT, json.dumps(mark))
    for name, rows in zip(_TABLES, _tables(details, mistakes), strict=True):
        write_atomically(folder / name, csv_text(rows))
    shown = [
        it._replace(thumbnail=None)._asdict() | {"thumbnail": it.thumbnail and base64.b64encode(it.thumbnail).decode()}
        for it in details.worst_mistakes
    ]
    lists = {
        "classes": [it._asdict() for it in details.classes],
        "calibration": [it._asdict() for it in details.calibration],
        "worst_mistakes": shown,
    }
    write_atomically(folder / DOCUMENT, json.dumps(mark | vars(details) | lists, allow_nan=False) + "\n")


def read_details(folder: Path) -> Details | None:
    """Returns the details in `folder`, or None if there are none or writing them was interrupted."""
    stored = _document(folder)
    if stored is None or "scores" not in stored:
        return None
    if stored["format"] > FORMAT_VERSION:
        raise InputError(f"{folder} is in details format {stored['format']}, which needs a newer hvdtrain.")
    try:
        return Details(
            stored["step"],
            stored["scores"],
            [ClassScores(**it) for it in stored["classes"]],
            [Confusion(*it) for it in stored["confusions"]],
            [CalibrationBin(**it) for it in stored["calibration"]],
            stored["calibration_error"],
            stored["mistake_count"],
            [
                Mistake(**it | {"thumbnail": it["thumbnail"] and base64.b64decode(it["thumbnail"], validate=True)})
                for it in stored["worst_mistakes"]
            ],
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / DOCUMENT}: is damaged ({error!r}). `eval --details` writes it again.") from error


def remove_details(folder: Path) -> None:
    """Deletes only the files that hvdtrain wrote in `folder`."""
    if _document(folder) is None:
        return
    for name in (*_TABLES, DOCUMENT):
        (folder / name).unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


def _tables(details: Details, mistakes: Sequence[Mistake]) -> list[list[Sequence[str | float | None]]]:
    names = [it.name for it in details.classes]
    columns = len(ClassScores._fields) - (0 if "map" in details.scores else 1)
    return [
        [
            ("label", *ClassScores._fields[:columns], "display_name"),
            *((label, *it[:columns], display_name(it.name)) for label, it in enumerate(details.classes)),
        ],
        [Confusion._fields, *((names[it.actual], names[it.predicted], it.images) for it in details.confusions)],
        [CalibrationBin._fields, *details.calibration],
        [Mistake._fields[:-1], *(it[:-1] for it in mistakes)],
    ]


def _document(folder: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads((folder / DOCUMENT).read_bytes())
    except (OSError, ValueError):
        return None
    is_ours = isinstance(stored, dict) and "hvdtrain" in stored and isinstance(stored.get("format"), int)
    return stored if is_ours else None
