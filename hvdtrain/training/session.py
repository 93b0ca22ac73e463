"""Manages a rank's use of the run folder: the heartbeat, logs, checkpoints and summary."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.membership import Member
from hvdtrain.cluster.monitor import Verdict
from hvdtrain.cluster.seats import Place
from hvdtrain.errors import ERROR_PREFIX, EXIT_STOPPED, HvdtrainError
from hvdtrain.metrics.findings import Scores
from hvdtrain.models.keras_files import Standalone
from hvdtrain.models.pretrained import from_checkpoint
from hvdtrain.runs.checkpoint import Checkpoint, RunState
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.details import Details, Mistake, write_details
from hvdtrain.runs.exports import add_export
from hvdtrain.runs.goodput import Accounts, Goodput, accounts_of_clock, describe_slow_rank
from hvdtrain.runs.logs import Record
from hvdtrain.runs.mirrored_folder import folder_to_work_in
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.plan import Plan, PlannedStep
from hvdtrain.terminal import warn
from hvdtrain.training.announcements import describe_end
from hvdtrain.training.checkpointing import Saver
from hvdtrain.training.custody import Custody
from hvdtrain.training.divergence import Diverged
from hvdtrain.training.journal import Journal
from hvdtrain.training.observers import Observer
from hvdtrain.training.observers.tensorboard import Profiler, TensorBoard
from hvdtrain.training.observers.terminal import Terminal
from hvdtrain.training.observers.trackers.tracker import Tracker
from hvdtrain.training.step_records import Every
from hvdtrain.training.stopping import Outcome, StopRequests

_RECORD_FIELDS = ("kind", "step", "epoch", "raw", "sets", "only_answer", "number", "seconds", "time", "plateau")


class Session:
    """One start of a run, until it ends or stops. A run that is resumed twice has three sessions."""

    is_logged: Every  # set by `open`

    def __init__(
        self,
        options: TrainOptions,
        cluster: Cluster,
        clocks: tuple[Clock, Goodput],
        callback: Observer | None,
        cleanup: ExitStack,
        member: Member | None,
    ) -> None:
        """With a `member`, the ranks may change while the session lasts."""
        assert options.log_dir is not None
        self.options = options
        self.cluster = cluster
        self.clock, self.goodput = clocks
        self.member = member
        self.folder = folder_to_work_in(options.log_dir)
        self.custody = Custody(self.folder, cluster, options, member)
        self.journal = Journal(options)
        self.stop = StopRequests(self.clock, options.time_limit, obeys_term=not (member and member.seat.may_leave))
        self.saver = Saver(cluster)
        self.scores: Scores | None = None  # of an evaluation whose details are yet to be written
        self.is_saved = False
        self.saved_at = time.monotonic()
        self.skipped_steps = 0
        self.has_diverged = False  # set from a divergence until the next checkpoint, which stores the corrected table
        self._slow_rank: dict[str, Any] | None = None
        self._observers = [callback] if callback and cluster.rank == 0 else []
        self._leads = False  # whether this rank writes the logs and the summary
        self._state: RunState | None = None
        # Runs last, so that a shutdown's grace period goes to the checkpoint first.
        cleanup.callback(self._close_observers)
        cleanup.callback(self.leave)

    def claim(self) -> None:
        """Locks the run folder, which stays unchanged until `open`. All ranks must call it."""
        self.custody.claim([])
        if self.cluster.rank == 0:
            self._lead()

    def _lead(self) -> None:
        assert self.custody.lock
        self._leads = True
        self.journal.write_to(self.folder)
        self.stop.watch(self.folder)
        self.custody.lock.start_heartbeat(self._heartbeat)

    def leave(self) -> None:
        """Finishes this rank's writes, and gives up the folder."""
        self.saver.close()
        self.custody.release()

    def wants_to_stop(self) -> bool:
        return self.stop.wanted() or any(observer.wants_to_stop for observer in self._observers)

    def raise_if_failed(self) -> None:
        """Raises the error of a checkpoint or an upload that has failed in the background."""
        self.saver.raise_if_failed()
        self.folder.raise_if_failed()

    @contextmanager
    def doing(self, activity: str, clock_part: str, slow: bool = False) -> Iterator[None]:
        with self.cluster.pulse.doing(activity, slow), self.clock.timing(clock_part), self.goodput.timing(clock_part):
            yield

    def open(self, state: RunState, resumed: Checkpoint | None, plan: Plan) -> None:
        """Rewinds the run folder to `state`'s step, and starts the logs and the observers."""
        self._state = state
        self.clock.resume(state.clock)
        if earlier := self.cluster.broadcast(self._earlier_accounts(state) if self._leads else None):
            self.goodput.resume(*earlier)
        self._keep_checkpoints(state.step)
        state.goodput = self.goodput.reading()
        self.journal.summarise(**self._description(plan), **_progress(state, resumed))
        self.skipped_steps = self.journal.summary["skipped_steps"]
        self._open_logs(state, plan, resumed.metrics if resumed else "")
        # A checkpoint that came from another host is saved again, so that every folder has it.
        has_it = not self.custody.lock or state.step in dict(self.folder.checkpoints.listing())
        self.is_saved = not self.cluster.any_rank(resumed is None or not has_it)

    def prepare_to_join(self, state: RunState, plan: Plan) -> None:
        self._state = state
        self.journal.summarise(**self._description(plan), **_progress(state, None))
        self._open_logs(state, plan, "")

    def regroup(self, state: RunState, plan: Plan, place: Place) -> None:
        """Hands out the run folder among a new group of ranks, whose state is already the same. All must call it."""
        self.custody.claim(place.names)
        self._keep_checkpoints(state.step)
        if self.cluster.rank == 0 and not self._leads:
            self.saver.wait()
            saved = self.folder.checkpoints
            if (best := self.saver.best) and best.state.step not in dict(saved.listing()):
                with self.folder.writing(saved.path):
                    saved.add(best, keep=0)
            self._lead()
            self._open_logs(state, plan, self.journal.metrics())
            # The former rank 0 may have been lost in a save, and only a save brings the summary up to date.
            self.is_saved = False
            self.saved_at = -math.inf
        self._slow_rank = None
        self.journal.summarise(**self._description(plan))
        self.is_saved = not self.cluster.any_rank(not self.is_saved)
        self.stop.reason = self.stop.reason or ("the loss of a rank" if place.is_last else None)

    def _earlier_accounts(self, state: RunState) -> tuple[Accounts, float | None, int] | None:
        """Returns the arguments for `Goodput.resume`, or None for a new run."""
        summary = self.folder.read_summary() if self.custody.earlier_run else {}
        accounts = summary.get("goodput") or state.goodput
        if accounts is None:
            return (accounts_of_clock(state.clock), None, 0) if state.clock else None
        if summary.get("status") in ("done", "stopped"):
            return accounts, None, 0
        beat = self.folder.last_heartbeat or {}
        reached = max(beat.get("step", 0), summary.get("step", 0))
        return accounts, beat.get("time", accounts["time"]), max(0, reached - state.step)

    def _keep_checkpoints(self, step: int) -> None:
        """Starts to keep checkpoints, if this rank holds a lock and does not keep them yet."""
        if self.custody.lock and not self.saver.write:
            self.custody.rewind(step)
            self.saver.write = self._write_checkpoint
            self.is_saved = False

    def _description(self, plan: Plan) -> dict[str, Any]:
        return {
            "status": "running",
            "data_dir": str(self.options.data_dir.absolute()),
            "world_size": self.cluster.size,
            "total_steps": plan.total_steps,
            "train_images": [phase.images for phase in plan.phases],
            "diverged": self.has_diverged,
            "slow_rank": self._slow_rank,
        }

    def _open_logs(self, state: RunState, plan: Plan, metrics: str) -> None:
        options = self.options
        self.journal.open(state.table, metrics)
        self.is_logged = Every(options.display_every if options.log_every is None else options.log_every, plan)
        if self._leads:
            self._observers[:0] = self._own_observers(state, plan)

    def note_slow_rank(self, slow: dict[str, Any] | None) -> None:
        if slow and slow["rank"] != (self._slow_rank or {}).get("rank"):
            self.journal.tell(describe_slow_rank(slow))
        self._slow_rank = slow

    def _own_observers(self, state: RunState, plan: Plan) -> Iterator[Observer]:
        options = self.options
        if self.journal.screen:
            yield Terminal(self.journal.screen, plan, Every(options.display_every, plan))
        if options.tensorboard:
            tensorboard = TensorBoard(self.folder, state.step, Every(options.save_summary_steps, plan))
            if state.evaluation and state.evaluation["step"] == state.step:
                tensorboard.on_record(state.evaluation)  # TensorBoard has dropped all points from this step on
            yield tensorboard
        if options.profile_batches:
            yield Profiler(self.folder.profiles, *options.profile_batches, self.cluster.pulse)
        if options.tracker:
            yield Tracker(options, state, self.journal.summary, self.folder.metrics.read_text(), self.is_logged)

    def before_step(self, at: PlannedStep) -> None:
        for observer in self._observers:
            observer.before_step(at)

    def report(self, record: Record) -> None:
        """Shows a record to every observer, and logs it if it is due."""
        if record["kind"] == "samples" or self.is_logged(record):
            self.journal.log(record)
        for observer in self._observers:
            observer.on_record(record)

    def _end_observers(self) -> None:
        for observer in self._observers:
            observer.on_end(self.journal.summary)

    def _close_observers(self) -> None:
        for observer in self._observers:
            observer.close()

    def keep_details(self, find: Callable[[], tuple[Details, list[Mistake]]]) -> None:
        """Writes details/. A failure is only a warning, because the details can be recomputed from the checkpoint."""
        with self.doing("writing the details", "eval", slow=True):
            try:
                if self.cluster.rank == 0:
                    with self.folder.writing(self.folder.details):
                        write_details(self.folder.details, *find())
            except HvdtrainError as error:
                cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
                warn(f"the run keeps no details/, which `hvdtrain eval --details` also writes: {cause}")
            self.cluster.barrier()

    def record_end(self, state: RunState, outcome: Outcome) -> None:
        reached = state.evaluation if outcome.met_target else None
        self.journal.summarise(
            status=outcome.status,
            reason=outcome.reason,
            target=reached and {key: reached[key] for key in ("step", "seconds", "top1", "top5")},
            clock=self.clock.reading(),
            goodput=self.goodput.reading(),
            slow_rank=self._slow_rank,
        )
        self._end_observers()
        if self.cluster.rank == 0:
            self.journal.tell(describe_end(self.journal.summary, self.options))
        with self.cluster.pulse.doing("uploading the run", slow=True):
            self.folder.deliver(self.cluster.pulse.tick)

    def fail_as_diverged(self, divergence: Diverged) -> NoReturn:
        """Ends the job with a divergence error.

        All ranks must call it, so that no rank exits before rank 0 has recorded the cause."""
        with self.doing("saving", "save", slow=True):
            self.saver.wait()
            self.journal.summarise(diverged=True)
            message = divergence.explain(self.folder.checkpoints) if self.cluster.rank == 0 else None
            raise HvdtrainError(self.cluster.broadcast(message)) from None

    def record_failure(self, verdict: Verdict) -> None:
        try:
            self._note_failure(verdict)
        finally:
            self.folder.hand_over()  # with several ranks, the process exits next without running its clean-up

    def _note_failure(self, verdict: Verdict) -> None:
        """Records the failure in the summary. If the start was rejected, an earlier run's summary is left unchanged."""
        if not self._leads or (not self.journal.is_open and os.access(self.folder.summary, os.F_OK)):
            return
        fields = {
            "status": "stopped" if verdict.exit_code == EXIT_STOPPED else "failed",
            "error": verdict.message,
            "step": self._state.step if self._state else 0,
            "skipped_steps": self.skipped_steps,
            "world_size": self.cluster.size,
        }
        with suppress(HvdtrainError):  # the failure may be that the folder cannot be written
            self.journal.summarise(**fields)
            self.journal.tell(f"{verdict.traceback}{ERROR_PREFIX}{verdict.message}", on_screen=False)
        self.saver.close()  # a checkpoint that is being written is valid, so let it finish
        with suppress(HvdtrainError):
            self.journal.summarise(**fields)  # that checkpoint has just written an earlier step to the summary
        self._end_observers()
        self._close_observers()

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        is_copy = not self._leads
        with self.folder.writing(self.folder.checkpoints.path):
            self.folder.checkpoints.add(checkpoint, 1 if is_copy else self.options.keep_checkpoints, not is_copy)
        if is_copy:
            return
        self.journal.summarise(diverged=False, slow_rank=self._slow_rank, **_progress(checkpoint.state, checkpoint))
        if self.options.export_checkpoints:
            with tf.device("/CPU:0"):
                standalone = Standalone(from_checkpoint(checkpoint, "the checkpoint"))
                add_export(self.folder, checkpoint.state.step, standalone.save)

    def _heartbeat(self) -> dict[str, Any]:
        pulse = self.cluster.pulse
        beat = pulse.beat()
        limit = self.options.slow_timeout if beat.is_slow else self.options.hang_timeout
        return {
            "step": self._state.step if self._state else 0,
            "activity": beat.activity,
            "idle_seconds": time.monotonic() - pulse.last_tick,
            "stalled_after": limit / 5,
            "goodput": self.goodput.reading(),
            "slow_rank": self._slow_rank,
        }


def _progress(state: RunState, saved: Checkpoint | None) -> dict[str, Any]:
    latest = state.evaluation
    return {
        "step": state.step,
        "checkpoint_step": saved and state.step,
        "weights_sha256": saved and saved.weights_sha256(),
        "skipped_steps": int(saved.tensors["counters/skipped"]) if saved else 0,
        "eval": latest and {key: value for key, value in latest.items() if key not in _RECORD_FIELDS},
        "eval_raw": latest and latest.get("raw"),
        "eval_sets": latest and latest.get("sets"),
        "only_answer": latest and latest.get("only_answer"),
        "eval_step": latest and latest["step"],
        "best": state.best,
        "default_checkpoint": state.default_checkpoint(),
        "worst_classes": state.worst_classes,
        "clock": state.clock,
        "goodput": state.goodput,
    }
