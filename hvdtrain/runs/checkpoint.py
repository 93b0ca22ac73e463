"""The checkpoint format: a folder of tensors, state and logs, with their checksums."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, NonNegativeInt, PositiveInt, TypeAdapter

from hvdtrain.atomic import write_atomically
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.runs.records import describe_invalid
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.table import Precision

FORMAT_VERSION = 2  # in 1, `metrics` is the whole log, and no group holds moving averages
TENSORS = "tensors.safetensors"
STATE = "state.json"
METRICS = "metrics.jsonl"
CHECKSUMS = "SHA256SUMS"
FILES = (TENSORS, STATE, METRICS, CHECKSUMS)


class DamagedCheckpoint(InputError):
    pass


@dataclass
class ShippedTable:
    name: str
    values: dict[str, Any]  # as its file had them when the run began, before any flag


@dataclass
class RunState:
    """All of a run but its tensors."""

    started: float  # also tells one run's checkpoints from another's
    table: dict[str, Any]
    model: dict[str, Any]
    data: dict[str, dict[str, Any]]
    order_version: int
    splits: list[PositiveInt]  # for each phase, the parts that a slice is cut into
    precision: Precision = "fp32"
    step: NonNegativeInt = 0
    clock: dict[str, float] = field(default_factory=dict)
    evaluation: dict[str, Any] | None = None  # the latest
    best: dict[str, Any] | None = None
    worst_classes: list[dict[str, Any]] = field(default_factory=list)
    shipped_table: ShippedTable | None = None  # if the run follows one

    @property
    def is_best(self) -> bool:
        return self.best is not None and self.best["step"] == self.step

    def default_checkpoint(self) -> Literal["best", "latest"]:
        """Returns which checkpoint is the run's model. Early stopping goes on past the best one only to be sure."""
        return "best" if self.best and stored_table(self.table).eval.plateau else "latest"


class _Versioned(BaseModel):
    format: int


class _Scores(BaseModel):
    step: int


class _Contents(BaseModel):
    """Checks the scores of a `RunState`. Its table, model and data are checked where they are used."""

    evaluation: _Scores | None = None
    best: _Scores | None = None


@dataclass
class Checkpoint:
    state: RunState
    tensors: dict[str, np.ndarray]  # GROUP/NAME: model, ema, their moving averages, counters, the optimizer's slots
    metrics: str  # the end of the log: every record from some step on

    def group(self, name: str) -> dict[str, np.ndarray]:
        prefix = f"{name}/"
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}

    def weights_for_use(self) -> dict[str, np.ndarray]:
        return self.group("ema") or self.group("model")

    def weights_sha256(self) -> str:
        return weights_sha256(self.group("model"))


def weights_sha256(weights: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(json.dumps([name, weights[name].shape]).encode())
        digest.update(np.ascontiguousarray(weights[name], "<f4").data)
    return digest.hexdigest()


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    contents = {
        TENSORS: safetensors.numpy.save(checkpoint.tensors),
        STATE: json.dumps({"format": FORMAT_VERSION, **asdict(checkpoint.state)}, indent=1).encode(),
        METRICS: checkpoint.metrics.encode(),
    }
    for name, content in contents.items():
        write_atomically(folder / name, content)
    write_atomically(folder / CHECKSUMS, "".join(_checksum_line(name, content) for name, content in contents.items()))


def read_checkpoint(folder: Path) -> Checkpoint:
    checksums = _read(folder / CHECKSUMS).decode(errors="replace")

    def verified(name: str) -> bytes:
        content = _read(folder / name)
        if _checksum_line(name, content) not in checksums:
            raise DamagedCheckpoint(f"{folder / name} does not match its checksum")
        return content

    state = _parse_state(verified(STATE), folder)
    try:
        tensors = safetensors.numpy.load(verified(TENSORS))
    except safetensors.SafetensorError as error:
        raise InputError(f"{folder / TENSORS}: matches its checksum, but cannot be read: {error}.") from None
    return Checkpoint(state, tensors, verified(METRICS).decode(errors="replace"))


def _parse_state(text: bytes, folder: Path) -> RunState:
    """The checksum holds, so a fault here is an edit. It is refused, and no older checkpoint takes its place."""
    try:
        values = json.loads(text)
        if (version := _Versioned.model_validate(values).format) > FORMAT_VERSION:
            raise InputError(f"{folder} is in checkpoint format {version}, which needs a newer hvdtrain.")
        _Contents.model_validate(values)
        return TypeAdapter(RunState).validate_python(values)
    except ValueError as error:
        raise InputError(f"{folder / STATE}: {describe_invalid(error)}. Undo the edit to that file.") from None


def _checksum_line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path} is missing") from None
    except OSError as error:  # the checkpoint may well be whole, so this is no reason to fall back
        raise HvdtrainError(f"{path} cannot be read: {error.strerror}.") from error
