"""The data that is sent to a tracker, in a form that suits every service."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from hvdtrain.runs.logs import Record

DEFAULT_PROJECT = "hvdtrain"
REPLACED = "hvdtrain.replaced"  # tags a tracked run whose last steps were retrained differently in a newer tracked run
RUN_ID = "hvdtrain.run"
TABLE_HASH = "start.table_sha256"


class TrackedRun(NamedTuple):
    id: str  # the same at every start of a run
    name: str
    started: float
    parameters: dict[str, Any]  # the table's settings, which determine what is computed
    details: dict[str, Any]  # where and how this start runs
    step: int  # the step of the checkpoint that this start resumes from
    next_row: int  # the first row that is not in that checkpoint's log

    def is_rewind_of(self, tracked: Mapping[str, Any], next_row: int) -> bool:
        """Returns whether the tracked run, given its details and results, has steps that will now differ.

        No service can delete logged steps. If the run was merely killed, its steps are repeated exactly and can
        stay."""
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
    """Sends a run to one tracking service. If a method raises, `connect` is called again, and the call is retried."""

    def __init__(self, run: TrackedRun) -> None: ...

    def connect(self) -> str:
        """Finds or creates the tracked run, and reads which steps it has. Returns where users can view the run."""

    def add(self, points: Sequence[Point]) -> None:
        """Sends the points that the tracked run does not have yet."""

    def finish(self, result: dict[str, Any]) -> None: ...


def row_of(kind: str, step: int) -> int:
    """Returns a record's position in the log.

    The evaluation after N steps and training step N get separate rows, because a run may stop between them."""
    return 2 * step + (kind == "train")


def point_of(record: Record, time: float) -> Point:
    numbers = {name: value for name, value in flattened(record).items() if type(value) in (int, float)}
    values = {f"{record['kind']}/{name}": value for name, value in numbers.items() if name != "step"}
    return Point(record["kind"], record["step"], time, values)


def flattened(value: Any, path: str = "") -> dict[str, Any]:
    """Flattens nested values into one dict, whose keys are paths as `--set` takes them, such as `phases.0.lr`."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path.removeprefix("."): value}
    return {name: leaf for key, inner in value.items() for name, leaf in flattened(inner, f"{path}.{key}").items()}
