"""The measurements that `tune` takes, and the log from which an interrupted `tune` continues."""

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
    """The result of one measurement. Times are the slowest rank's, in seconds, and all ranks get the same values."""

    cost: _Seconds = 0  # the time spent taking this measurement
    setup: _Seconds = 0  # one-off setup time that the real run will also spend
    compile: _Seconds = 0  # compile time, which the real run will spend for each shape
    seconds: _Seconds = 0  # the time of one step, one full evaluation, or one checkpoint
    first_epoch: _Seconds = 0  # the time of a step whose images are not cached yet
    memory: int = 0  # peak memory, in bytes
    parts: int = 1  # the number of parts that a batch was split into to fit in memory
    loss: float | None = None  # None where it was not finite

    def answers(self, question: object) -> bool:
        """Returns whether this measurement is usable.

        Except for a trial, it must have a positive time, because the tuner divides by that time."""
        return self.seconds > 0 or (isinstance(question, list) and question[0] == "trial")


class Lab(Protocol):
    def start(self) -> Measurement:
        """Builds the model."""

    def speed(self, values: Values, seconds: float) -> Measurement:
        """Measures the training speed of the table's first phase."""

    def evaluation(self, values: Values, seconds: float) -> Measurement: ...

    def trial(self, values: Values) -> Measurement:
        """Trains with the table from the initial weights, and returns the final training loss."""


class Log(BaseModel):
    """The saved measurements of one `tune`.

    Each decision depends only on the measurements before it, so replaying the log leads to the same decisions."""

    format: Literal[1] = 1
    request: dict[str, Any]
    data: str
    machine: dict[str, Any]
    operations_a_second: _Seconds = 0  # of all ranks together, from which the network was chosen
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
    """Returns the log, or None if it is missing or this release cannot read it. Its contents can be measured again."""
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
