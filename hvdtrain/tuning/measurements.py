"""What is measured, and the log of it from which a stopped `tune` continues."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, Field, ValidationError

from hvdtrain.atomic import write_atomically
from hvdtrain.errors import InputError

Values = dict[str, Any]  # a table, as its file holds it
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Measurement(BaseModel):
    """In seconds, of the slowest rank. All ranks get the same."""

    cost: _Seconds = 0  # of taking it
    setup: _Seconds = 0  # what a run will spend on the same before it can begin, once
    compile: _Seconds = 0  # likewise, for each shape
    seconds: _Seconds = 0  # a step, an evaluation of the whole set, or a checkpoint
    first_epoch: _Seconds = 0  # a step whose images are not cached yet
    memory: int = 0  # bytes at the peak
    parts: int = 1  # into which a batch had to be split to fit
    loss: float | None = None  # None where it was not finite

    def answers(self, question: object) -> bool:
        """Whether it can be used. All but a trial take some time, by which the tuner divides."""
        return self.seconds > 0 or (isinstance(question, list) and question[0] == "trial")


class Lab(Protocol):
    def start(self) -> Measurement:
        """Builds the model."""

    def speed(self, values: Values, seconds: float) -> Measurement:
        """Of the table's first phase."""

    def evaluation(self, values: Values, seconds: float) -> Measurement: ...

    def trial(self, values: Values) -> Measurement:
        """Trains the table from the first weights."""


class Log(BaseModel):
    """Each decision follows from the measurements before it, so going through them again leads to the same place."""

    format: Literal[1] = 1
    request: dict[str, Any]
    data: str
    machine: dict[str, Any]
    measurements: dict[str, Measurement] = {}
    result: dict[str, Any] | None = None

    @staticmethod
    def key_of(question: object) -> str:
        return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()[:16]

    def save(self, file: Path) -> None:
        write_file(file, self.model_dump_json(indent=1) + "\n")


def log_beside(table: Path) -> Path:
    return table.with_name(f"{table.name}.tuning.json")


def read_log(file: Path) -> Log | None:
    """None where there is none that this release can use. It holds nothing that cannot be measured again."""
    try:
        return Log.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None


def write_file(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, text)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}.") from error
