"""Reads the records of metrics.jsonl, and keeps the end of that log for checkpoints."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from hvdtrain.errors import InputError

TAIL_BYTES = 2**20  # about 3,500 records


class _AnyRecord(BaseModel):
    """The fields that our own readers rely on. A number that was not finite is null."""

    model_config = ConfigDict(strict=True)

    step: int


class _TimedRecord(_AnyRecord):
    epoch: float
    seconds: float
    loss: float | None
    top5: float | None = None  # a step on unlabelled images has none


class _TrainRecord(_TimedRecord):
    lr: float
    images_per_second: float | None
    total_loss: float | None
    batch_size: int
    image_size: list[int]


class _EvalRecord(_TimedRecord):
    top1: float
    top5: float | None
    number: int
    time: str


_KINDS: dict[str, type[_AnyRecord]] = {"train": _TrainRecord, "eval": _EvalRecord, "samples": _AnyRecord}


def read_records(lines: Iterable[str], source: object, skip_damaged: bool = False) -> Iterator[dict[str, Any]]:
    """Yields the records of the kinds that hvdtrain writes.

    It skips blank lines, other programs' records, and a last line that was cut short by a kill.
    """
    for number, line in enumerate(lines, 1):
        if not line.strip() or not line.endswith("\n"):
            continue
        try:
            record = json.loads(line)
            if isinstance(record, dict) and (kind := _KINDS.get(str(record.get("kind")))):
                kind.model_validate(record)
                yield record
        except ValueError as error:
            if not skip_damaged:
                raise InputError(
                    f"{source}:{number}: {describe_invalid(error)}. Correct or delete that line."
                ) from None


def describe_invalid(error: ValueError) -> str:
    """Returns the first problem that reading or checking JSON has found, as `key: cause`."""
    if not isinstance(error, ValidationError):
        return f"is not JSON: {error}"
    problem = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))


class LogTail:
    """Keeps the latest steps' log lines, up to about `TAIL_BYTES`, so that checkpoints do not grow with the run."""

    def __init__(self) -> None:
        self._lines: deque[tuple[int, str]] = deque()
        self._bytes = 0

    def add(self, step: int, line: str) -> None:
        self._lines.append((step, line))
        self._bytes += len(line)
        while self._bytes > TAIL_BYTES and (oldest := self._lines[0][0]) < step:
            while self._lines[0][0] == oldest:
                self._bytes -= len(self._lines.popleft()[1])

    def text(self) -> str:
        return "".join(line for _, line in self._lines)
