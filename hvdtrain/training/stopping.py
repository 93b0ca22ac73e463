"""Decides when a run ends: from the goals that all ranks share, or from this rank's requests to stop."""

import os
import signal
from typing import NamedTuple

from hvdtrain.errors import EXIT_DONE, EXIT_STOPPED, HvdtrainError, InputError
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.options import TrainOptions
from hvdtrain.signals import received_signal
from hvdtrain.strategy.plan import Plan


class Outcome(NamedTuple):
    status: str
    reason: str  # shown to the user
    exit_code: int = EXIT_DONE
    met_target: bool = False


class Goals:
    def __init__(self, plan: Plan, options: TrainOptions) -> None:
        self._plan = plan
        self.last_step = plan.total_steps if options.max_steps is None else min(plan.total_steps, options.max_steps)
        targets = {"top1": options.target_top1, "top5": options.target_top5}
        self._targets = {name: target for name, target in targets.items() if target is not None}
        if self._targets and not plan.table.eval.enabled:
            raise InputError(f"--target_{min(self._targets)} needs evaluations, and the table turns them off.")

    def has_work_left(self, run: RunState) -> bool:
        is_over = self.target_is_met(run) or self.is_on_plateau(run)
        return (run.step < self.last_step or self.evaluation_is_due(run)) and not is_over

    def evaluation_is_due(self, run: RunState) -> bool:
        return self._plan.evaluates_after(run.step) and (run.evaluation or {}).get("step") != run.step

    def is_on_plateau(self, run: RunState) -> bool:
        plateau = self._plan.table.eval.plateau
        latest = run.evaluation or {}
        if plateau is None or latest.get("step") != run.step or "plateau" not in latest:
            return False
        return latest["plateau"]["waited"] >= plateau.patience

    def target_is_met(self, run: RunState) -> bool:
        latest = run.evaluation
        if not self._targets or latest is None or latest["step"] != run.step:
            return False
        return all(latest[name] >= target - 1e-12 for name, target in self._targets.items())


class StoppedEarly(HvdtrainError):
    exit_code = EXIT_STOPPED


class StopRequests:
    def __init__(self, clock: Clock, time_limit: float | None, obeys_term: bool = True) -> None:
        self.reason: str | None = None
        self._clock = clock
        self._time_limit = time_limit
        self._ignored = None if obeys_term else signal.SIGTERM
        self._folder: RunFolder | None = None

    def watch(self, folder: RunFolder) -> None:
        """From now on, a stop file in the folder also requests a stop."""
        self._folder = folder
        with folder.writing(folder.obeyed_stop_file):
            folder.obeyed_stop_file.unlink(missing_ok=True)

    def wanted(self) -> bool:
        self.reason = self.reason or received_signal(apart_from=self._ignored)
        if self.reason is None and self._time_limit is not None and self._clock.this_start >= self._time_limit:
            self.reason = "the time limit"
        if self.reason is None and self._folder and os.access(self._folder.stop_file, os.F_OK):
            with self._folder.writing(self._folder.obeyed_stop_file):
                # Renamed so that the resumed run does not stop again.
                self._folder.stop_file.replace(self._folder.obeyed_stop_file)
            self.reason = "the stop file"
        return self.reason is not None

    def leave_if_wanted(self) -> None:
        """Raises `StoppedEarly` if a stop was requested. Long tasks call it while there is no state to save yet."""
        if self.wanted():
            raise StoppedEarly(f"stopped by {self.reason} during start-up. Run the same command again.")
