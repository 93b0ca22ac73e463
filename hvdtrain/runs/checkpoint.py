"""The checkpoint format: a folder of tensors, state and logs, with their checksums."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hvdtrain.atomic import write_atomically
from hvdtrain.errors import HvdtrainError, InputError

FORMAT_VERSION = 1
TENSORS, STATE, METRICS, CHECKSUMS = "tensors.safetensors", "state.json", "metrics.jsonl", "SHA256SUMS"
FILES = (TENSORS, STATE, METRICS, CHECKSUMS)


class DamagedCheckpoint(InputError):
    pass


@dataclass
class RunState:
    """All of a run but its tensors."""

    started: float  # also tells one run's checkpoints from another's
    table: dict[str, Any]
    model: dict[str, Any]
    data: dict[str, dict[str, Any]]
    order_version: int
    splits: list[int]  # for each phase, the parts that a slice is cut into
    precision: str = "fp32"
    step: int = 0
    clock: dict[str, float] = field(default_factory=dict)
    evaluation: dict[str, Any] | None = None  # the latest
    best: dict[str, Any] | None = None
    worst_classes: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Checkpoint:
    state: RunState
    tensors: dict[str, np.ndarray]  # GROUP/NAME, where the groups are model, ema, counters and the optimizer's slots
    metrics: str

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

    state = json.loads(verified(STATE))
    if (version := state.pop("format")) > FORMAT_VERSION:
        raise InputError(f"{folder} is in checkpoint format {version}, which needs a newer hvdtrain.")
    return Checkpoint(RunState(**state), safetensors.numpy.load(verified(TENSORS)), verified(METRICS).decode())


def _checksum_line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path} is missing") from None
    except OSError as error:  # the checkpoint may well be whole, so this is no reason to fall back
        raise HvdtrainError(f"{path} cannot be read: {error.strerror}.") from error
