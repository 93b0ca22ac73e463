"""This rank's reasons to ask for a stop."""

from pathlib import Path

from hvdtrain.errors import EXIT_STOPPED, HvdtrainError
from hvdtrain.runs.clock import Clock
from hvdtrain.signals import received_signal


class StoppedEarly(HvdtrainError):
    exit_code = EXIT_STOPPED


class StopRequests:
    def __init__(self, clock: Clock, time_limit: float | None) -> None:
        self.reason: str | None = None
        self.stop_file: Path | None = None
        self._clock, self._time_limit = clock, time_limit

    def wanted(self) -> bool:
        self.reason = self.reason or received_signal()
        if self.reason is None and self._time_limit is not None and self._clock.this_start >= self._time_limit:
            self.reason = "the time limit"
        if self.reason is None and self.stop_file is not None and self.stop_file.exists():
            self.stop_file.unlink(missing_ok=True)  # or the resumed run would stop again
            self.reason = "the stop file"
        return self.reason is not None

    def leave_if_wanted(self) -> None:
        """For long work before there is any state to save."""
        if self.wanted():
            raise StoppedEarly(f"stopped by {self.reason} during start-up. Run the same command again.")
