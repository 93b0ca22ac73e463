"""What a tracker is told, in terms that fit every service."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from hvdtrain.runs.logs import Record

DEFAULT_PROJECT = "hvdtrain"
REPLACED = "hvdtrain.replaced"  # marks a tracked run whose last steps were trained again, differently, in another
RUN_ID = "hvdtrain.run"
TABLE_HASH = "start.table_sha256"


class TrackedRun(NamedTuple):
    id: str  # the same at every start of a run
    name: str
    started: float
    parameters: dict[str, Any]  # what is computed
    details: dict[str, Any]  # where and how, at this start
    step: int  # of the checkpoint that this start goes on from
    next_row: int  # the first that this checkpoint's log lacks

    def is_rewind_of(self, tracked: Mapping[str, Any], next_row: int) -> bool:
        """Whether a tracked run, with these details and results, holds steps that will now come out differently.

        No service can delete them. After a mere kill they are repeated as they were, and may stay.
        """
        has_other_table = tracked.get(TABLE_HASH, self.details[TABLE_HASH]) != self.details[TABLE_HASH]
        has_diverged = str(tracked.get("result.diverged")) == "True"
        had_later_checkpoint = int(tracked.get("result.checkpoint_step") or 0) > self.step
        return has_diverged or (next_row > self.next_row and (has_other_table or had_later_checkpoint))


class Point(NamedTuple):
    """The numbers of one record of metrics.jsonl."""

    kind: str
    step: int
    time: float
    values: dict[str, float]


class Writer(Protocol):
    """After any of these has raised, `connect` comes again, and then the call that failed."""

    def __init__(self, run: TrackedRun) -> None: ...

    def connect(self) -> str:
        """Finds or creates the run, and learns which steps it has. Returns where people can see it."""

    def add(self, points: Sequence[Point]) -> None:
        """Leaves out what the run has already."""

    def finish(self, result: dict[str, Any]) -> None: ...


def row_of(kind: str, step: int) -> int:
    """A record's place in the log. A stop may fall between the evaluation after N steps and the training step N."""
    return 2 * step + (kind == "train")


def point_of(record: Record, time: float) -> Point:
    numbers = {name: value for name, value in flattened(record).items() if type(value) in (int, float)}
    values = {f"{record['kind']}/{name}": value for name, value in numbers.items() if name != "step"}
    return Point(record["kind"], record["step"], time, values)


def flattened(value: Any, path: str = "") -> dict[str, Any]:
    """Names are paths as `--set` takes them, such as `phases.0.lr`."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path.removeprefix("."): value}
    return {name: leaf for key, inner in value.items() for name, leaf in flattened(inner, f"{path}.{key}").items()}
