"""The observers of a run: the terminal, TensorBoard, trackers, the profiler and the user's callback.

Observers run on rank 0 and do not change training. Each one sees every step, and chooses which steps to keep."""

import copy
from collections.abc import Callable
from typing import Any

from hvdtrain.runs.logs import Record
from hvdtrain.strategy.plan import PlannedStep

Callback = Callable[[Record], bool | None]


class Observer:
    wants_to_stop = False

    def before_step(self, at: PlannedStep) -> None:
        """Called before the step is queued on the device."""

    def on_record(self, record: Record) -> None:
        """Called with the record of every step and evaluation. On a GPU, a step's record arrives one step late."""

    def on_end(self, summary: dict[str, Any]) -> None:
        """Called when the run is done, has stopped or has failed, after its last checkpoint."""

    def close(self) -> None:
        """Releases what the observer holds. It may be called twice."""


class CallbackObserver(Observer):
    """Calls the user's callback.

    If the callback raises, the run stops, and the error is kept until the run is saved."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self.error: BaseException | None = None

    def on_record(self, record: Record) -> None:
        try:
            if self.error is None and self._callback(copy.deepcopy(record)):
                self.wants_to_stop = True
        except (Exception, SystemExit) as error:
            self.error = error
            self.wants_to_stop = True
