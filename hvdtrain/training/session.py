"""Manages a rank's use of the run folder: the lock, heartbeat, logs, checkpoints and summary."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.monitor import Verdict
from hvdtrain.errors import ERROR_PREFIX, EXIT_STOPPED, HvdtrainError, InputError
from hvdtrain.models.keras_files import Standalone
from hvdtrain.models.pretrained import from_checkpoint
from hvdtrain.runs.checkpoint import Checkpoint, RunState
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.details import Details, Mistake, write_details
from hvdtrain.runs.exports import add_export
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.liveness import RunLock, lock_token
from hvdtrain.runs.logs import Record
from hvdtrain.runs.mirrored_folder import folder_to_work_in
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.plan import Plan, PlannedStep
from hvdtrain.terminal import warn
from hvdtrain.training.announcements import describe_end
from hvdtrain.training.checkpointing import Saver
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
        self, options: TrainOptions, cluster: Cluster, clock: Clock, callback: Observer | None, cleanup: ExitStack
    ) -> None:
        assert options.log_dir is not None
        self.options = options
        self.cluster = cluster
        self.clock = clock
        self.folder = folder_to_work_in(options.log_dir)
        self.journal = Journal(self.folder if cluster.rank == 0 else None, options)
        self._observers = [callback] if callback and cluster.rank == 0 else []
        # Runs last, so that a shutdown's grace period goes to the checkpoint first.
        cleanup.callback(self._close_observers)
        self._lock = _claim_folder(cluster, self.folder, options.replicate_checkpoints, cleanup)
        self._state: RunState | None = None
        self.is_saved = False
        self.skipped_steps = 0
        self._clears = options.clear_log and not (self._lock and self.folder.was_cleared_for(options.clear_once))
        # This flag stays set from a divergence until the next checkpoint, which stores the table that the run continued
        # with.
        earlier = self.earlier_run.read_summary() if self.earlier_run else {}
        self.has_diverged = cluster.any_rank(earlier.get("diverged"))
        self.stop = StopRequests(clock, options.time_limit, self.folder if cluster.rank == 0 else None)
        self.saver = Saver(cluster, self._write_checkpoint if self._lock else None)
        cleanup.callback(self.saver.close)
        if self._lock and cluster.rank == 0:
            self._lock.start_heartbeat(self._heartbeat)

    @property
    def earlier_run(self) -> RunFolder | None:
        """The run folder, if this rank holds its lock and the run in it is to be resumed. Otherwise None."""
        return self.folder if self._lock and not self._clears else None

    def wants_to_stop(self) -> bool:
        return self.stop.wanted() or any(observer.wants_to_stop for observer in self._observers)

    def raise_if_failed(self) -> None:
        """Raises the error of a checkpoint or an upload that has failed in the background."""
        self.saver.raise_if_failed()
        self.folder.raise_if_failed()

    @contextmanager
    def doing(self, activity: str, clock_part: str, slow: bool = False) -> Iterator[None]:
        with self.cluster.pulse.doing(activity, slow), self.clock.timing(clock_part):
            yield

    def open(self, state: RunState, resumed: Checkpoint | None, plan: Plan) -> None:
        """Rewinds the run folder to `state`'s step, and starts the logs and the observers."""
        self._state = state
        self.clock.resume(state.clock)
        with self.folder.writing(self.folder.path):
            if self.earlier_run:
                self.folder.checkpoints.set_aside_after(state.step)
            elif self._lock:
                self.folder.clear(self.options.clear_once)
        self.journal.summarise(
            status="running",
            data_dir=str(self.options.data_dir.absolute()),
            world_size=self.cluster.size,
            total_steps=plan.total_steps,
            train_images=[phase.images for phase in plan.phases],
            diverged=self.has_diverged,
            **_progress(state, resumed),
        )
        self.skipped_steps = self.journal.summary["skipped_steps"]
        self.journal.open(state.table, resumed.metrics if resumed else "")
        options = self.options
        self.is_logged = Every(options.display_every if options.log_every is None else options.log_every, plan)
        if self.cluster.rank == 0:
            self._observers[:0] = self._own_observers(state, plan)
        # A checkpoint that came from another host is saved again, so that every folder has it.
        has_it = not self._lock or state.step in dict(self.folder.checkpoints.listing())
        self.is_saved = not self.cluster.any_rank(resumed is None or not has_it)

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
        if self.cluster.rank > 0 or (not self.journal.is_open and os.access(self.folder.summary, os.F_OK)):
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
        is_copy = self.cluster.rank > 0
        with self.folder.writing(self.folder.checkpoints.path):
            self.folder.checkpoints.add(checkpoint, 1 if is_copy else self.options.keep_checkpoints, not is_copy)
        if is_copy:
            return
        self.journal.summarise(diverged=False, **_progress(checkpoint.state, checkpoint))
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
    }


def _claim_folder(cluster: Cluster, folder: RunFolder, replicate: bool, cleanup: ExitStack) -> RunLock | None:
    """Locks the run folder on rank 0, and returns this rank's lock, if any.

    With `replicate`, one rank also takes a lock on each other host that does not share rank 0's folder."""
    lock = folder.claim() if cluster.rank == 0 else None
    token = cluster.broadcast(lock and lock.token)
    # An object store needs no copies, since every host can reach it.
    replicate = replicate and folder.address == folder.path
    if replicate and cluster.rank > 0 and cluster.local_rank == 0 and lock_token(folder.path) != token:
        try:
            lock = folder.claim()
        except InputError as error:
            warn(f"{cluster.host} keeps no copy of the checkpoints: {error}")
    if lock:
        cleanup.callback(lock.release)
        cleanup.callback(folder.hand_over)
    return lock
