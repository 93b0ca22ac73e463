"""The run folder as one rank keeps it: its lock, heartbeat, logs, checkpoints and summary."""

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
from hvdtrain.runs.mirrored_folder import folder_to_work_in
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.plan import Plan
from hvdtrain.terminal import warn
from hvdtrain.training.checkpointing import Saver
from hvdtrain.training.divergence import Diverged
from hvdtrain.training.reporting.announcements import describe_end
from hvdtrain.training.reporting.journal import Callback, Journal
from hvdtrain.training.stopping import Outcome, StopRequests

_SCORES = ("count", "top1", "top5", "loss", "balanced_top1", "map", "f1")


class RunRecord:
    def __init__(
        self, options: TrainOptions, cluster: Cluster, clock: Clock, callback: Callback | None, cleanup: ExitStack
    ) -> None:
        assert options.log_dir is not None
        self.options, self.cluster, self.clock = options, cluster, clock
        self.folder = folder_to_work_in(options.log_dir)
        self.journal = Journal(self.folder if cluster.rank == 0 else None, options, callback)
        cleanup.callback(self.journal.close_tracker)  # last of all: a grace period belongs to the checkpoint
        self._lock = _claim_folder(cluster, self.folder, options.replicate_checkpoints, cleanup)
        self._state: RunState | None = None
        self.is_saved = False
        self.skipped_steps = 0
        self._clears = options.clear_log and not (self._lock and self.folder.was_cleared_for(options.clear_once))
        # From a divergence to the next checkpoint, which holds the table that the run has gone on with.
        earlier = self.earlier_run.read_summary() if self.earlier_run else {}
        self.has_diverged = any(cluster.allgather(earlier.get("diverged")))
        self.stop = StopRequests(clock, options.time_limit, self.folder if cluster.rank == 0 else None)
        self.saver = Saver(cluster, self._write_checkpoint if self._lock else None)
        cleanup.callback(self.saver.close)
        if self._lock and cluster.rank == 0:
            self._lock.start_heartbeat(self._heartbeat)

    @property
    def earlier_run(self) -> RunFolder | None:
        """The folder, on the ranks that hold one and are to continue what is in it."""
        return self.folder if self._lock and not self._clears else None

    def wants_to_stop(self) -> bool:
        return self.stop.wanted() or self.journal.callback_wants_stop

    def raise_if_failed(self) -> None:
        """For what the threads beside the loop have found."""
        self.saver.raise_if_failed()
        self.folder.raise_if_failed()

    @contextmanager
    def doing(self, activity: str, clock_part: str, slow: bool = False) -> Iterator[None]:
        with self.cluster.pulse.doing(activity, slow), self.clock.timing(clock_part):
            yield

    def open(self, state: RunState, resumed: Checkpoint | None, plan: Plan) -> None:
        """Brings the folder back to `state`'s step."""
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
        self.journal.open(state.table, state.step, resumed.metrics if resumed else "")
        self.journal.start_tracker(state)
        if state.evaluation and state.evaluation["step"] == state.step:
            self.journal.plot(state.evaluation)  # TensorBoard drops all points from the first step of a start on
        # A checkpoint that came from another host is saved again, so that every folder has it.
        has_it = not self._lock or state.step in dict(self.folder.checkpoints.listing())
        self.is_saved = all(self.cluster.allgather(resumed is not None and has_it))

    def keep_details(self, find: Callable[[], tuple[Details, list[Mistake]]]) -> None:
        """They can be had again from the checkpoint, so they never cost the run that checkpoint."""
        with self.doing("writing the details", "eval", slow=True):
            try:
                if self.cluster.rank == 0:
                    with self.folder.writing(self.folder.details):
                        write_details(self.folder.details, *find())
            except HvdtrainError as error:
                cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
                warn(f"the run keeps no details/, which `hvdtrain eval --details` also writes: {cause}")
            self.cluster.allgather(None)

    def record_end(self, state: RunState, outcome: Outcome) -> None:
        reached = state.evaluation if outcome.met_target else None
        self.journal.summarise(
            status=outcome.status,
            reason=outcome.reason,
            target=reached and {key: reached[key] for key in ("step", "seconds", "top1", "top5")},
            clock=self.clock.reading(),
        )
        self.journal.tell_tracker_result()
        if self.cluster.rank == 0:
            self.journal.tell(describe_end(self.journal.summary, self.options))
        with self.cluster.pulse.doing("uploading the run", slow=True):
            self.folder.deliver(self.cluster.pulse.tick)

    def fail_as_diverged(self, divergence: Diverged) -> NoReturn:
        """On all ranks together, so that none ends the job before rank 0 has noted why."""
        with self.doing("saving", "save", slow=True):
            self.saver.wait()
            self.journal.summarise(diverged=True)
            message = divergence.explain(self.folder.checkpoints) if self.cluster.rank == 0 else None
            raise HvdtrainError(self.cluster.broadcast(message)) from None

    def record_failure(self, verdict: Verdict) -> None:
        try:
            self._note_failure(verdict)
        finally:
            self.folder.hand_over()  # with several ranks the process ends next, with no clean-up

    def _note_failure(self, verdict: Verdict) -> None:
        """A start that was refused leaves the record of an earlier run as it was."""
        if self.cluster.rank > 0 or (not self.journal.is_open and os.access(self.folder.summary, os.F_OK)):
            return
        fields = {
            "status": "stopped" if verdict.exit_code == EXIT_STOPPED else "failed",
            "error": verdict.message,
            "step": self._state.step if self._state else 0,
            "skipped_steps": self.skipped_steps,
            "world_size": self.cluster.size,
        }
        with suppress(HvdtrainError):  # the folder may be the failure
            self.journal.summarise(**fields)
            self.journal.tell(f"{verdict.traceback}{ERROR_PREFIX}{verdict.message}", on_screen=False)
        self.saver.close()  # a checkpoint on its way to disk is good, so let it arrive
        with suppress(HvdtrainError):
            self.journal.summarise(**fields)  # over that checkpoint's earlier step
        self.journal.tell_tracker_result()
        self.journal.close_tracker()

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
        "eval": latest and {key: latest[key] for key in _SCORES if key in latest},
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
    """Rank 0 holds the run folder. With `replicate`, so does one rank on each host that has a folder of its own."""
    lock = folder.claim() if cluster.rank == 0 else None
    token = cluster.broadcast(lock and lock.token)
    replicate = replicate and folder.address == folder.path  # every host reaches a store
    if replicate and cluster.rank > 0 and cluster.local_rank == 0 and lock_token(folder.path) != token:
        try:
            lock = folder.claim()
        except InputError as error:
            warn(f"{cluster.host} keeps no copy of the checkpoints: {error}")
    if lock:
        cleanup.callback(lock.release)
        cleanup.callback(folder.hand_over)
    return lock
