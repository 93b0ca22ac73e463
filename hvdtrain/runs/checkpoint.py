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

FORMAT_VERSION = 2  # in format 1, `metrics` is the whole log, and no tensor group holds moving averages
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
    values: dict[str, Any]  # the file's values when the run began, before any flag was applied


@dataclass
class RunState:
    """Everything that a checkpoint stores about a run, apart from its tensors and log."""

    started: float  # the start time, which also distinguishes the checkpoints of different runs
    table: dict[str, Any]
    model: dict[str, Any]
    data: dict[str, dict[str, Any]]
    order_version: int
    # For each phase, the number of micro-batches that each slice of the global batch is split into.
    splits: list[PositiveInt]
    precision: Precision = "fp32"
    step: NonNegativeInt = 0
    clock: dict[str, float] = field(default_factory=dict)
    goodput: dict[str, Any] | None = None
    evaluation: dict[str, Any] | None = None  # the latest evaluation
    best: dict[str, Any] | None = None
    worst_classes: list[dict[str, Any]] = field(default_factory=list)
    shipped_table: ShippedTable | None = None  # set if the run uses a table that ships with hvdtrain

    @property
    def is_best(self) -> bool:
        return self.best is not None and self.best["step"] == self.step

    def default_checkpoint(self) -> Literal["best", "latest"]:
        """Returns which checkpoint is used as the run's model.

        With early stopping that is the best checkpoint, because training continues past it only to confirm the plateau.
        """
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
    # Keyed by GROUP/NAME; the groups are model, ema, their moving averages, counters, and the optimizer's slots.
    tensors: dict[str, np.ndarray]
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
    """Parses state.json, whose checksum has already been verified.

    An invalid file must therefore have been edited. That is an error, and does not cause a fallback to an older
    checkpoint.
    """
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
    except OSError as error:  # the checkpoint may be intact, so do not fall back to an older one
        raise HvdtrainError(f"{path} cannot be read: {error.strerror}.") from error
