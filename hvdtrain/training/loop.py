"""The training loop."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import tensorflow as tf

from hvdtrain.engine.allreduce import Votes
from hvdtrain.engine.batch import Batch
from hvdtrain.engine.pacing import Pacer
from hvdtrain.errors import EXIT_STOPPED
from hvdtrain.metrics.findings import find_details
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.strategy.micro_batches import positions_of
from hvdtrain.strategy.plan import PlannedStep
from hvdtrain.training.divergence import Diverged, check_steps
from hvdtrain.training.evaluating import evaluate_all, note_evaluation
from hvdtrain.training.precise_bn import PreciseBN
from hvdtrain.training.replica import Replica
from hvdtrain.training.session import Session
from hvdtrain.training.step_records import StepRecorder
from hvdtrain.training.stopping import Goals, Outcome
from hvdtrain.training.stragglers import Stragglers


class Loop:
    """Runs the steps, evaluations and checkpoints.

    Every decision depends only on the step number, the shared state or the votes, so all ranks decide the same."""

    def __init__(
        self, replica: Replica, batch_norm: PreciseBN, run: RunState, session: Session, regroup_at: int | None = None
    ) -> None:
        self._replica = replica
        self._batch_norm = batch_norm
        self._run = run
        self._session = session
        self._plan = replica.job.plan
        self._cluster = replica.cluster
        self._options = session.options
        self._goals = Goals(self._plan, self._options)
        self._pacer = Pacer(replica.step.metric_names)
        self._queued: deque[tuple[PlannedStep, list[int]]] = deque()  # unreported steps, with the samples to log
        self._recorder = StepRecorder(session.clock, session.is_logged)
        self._skipped_in_a_row = int(replica.learner.state.counters["skipped_in_a_row"].numpy())
        self._mentioned_skips = session.skipped_steps
        self._regroup_at = regroup_at
        self._stragglers = Stragglers(replica)

    def run(self) -> Outcome | None:
        """Trains until the run is done or has to stop, then saves it and records its end.

        Returns None as soon as the ranks have to regroup, with every finished step reported."""
        session = self._session
        session.goodput.begin_training()
        try:
            with closing(self._pacer):
                if outcome := self._run_until_interrupted():
                    session.record_end(self._run, outcome)
                else:
                    session.goodput.interrupt()
                    self._catch_up()
                return outcome
        except Diverged as divergence:
            session.fail_as_diverged(divergence)

    def _run_until_interrupted(self) -> Outcome | None:
        try:
            return self._run_steps()
        except Exception as error:
            if self._session.member and self._session.member.is_interrupted_by(error):
                return None
            raise

    def _run_steps(self) -> Outcome | None:
        run = self._run
        session = self._session
        if outcome := self._between_steps(Votes(stop=self._cluster.any_rank(session.wants_to_stop()))):
            return outcome
        steps = range(run.step, self._goals.last_step)
        with closing(self._replica.batches(steps)) as batches:
            while not outcome:
                votes = self._take_step(batches, is_first=run.step == steps.start)
                self._report_steps()
                if votes.regroup and not votes.stop:
                    return None
                if self._stragglers.is_due(run.step):
                    session.note_slow_rank(self._stragglers.compare())
                outcome = self._between_steps(votes)
        return outcome

    def _take_step(self, batches: Iterator[Batch], is_first: bool) -> Votes:
        session = self._session
        at = self._plan.at(self._run.step)
        is_slow = is_first or at.step == at.phase.start_step  # workers start, and caches are cold
        is_timed = self._stragglers.is_timed(at)
        if is_timed and self._queued:
            self._catch_up()
        started = time.monotonic()
        with session.doing("reading data", "input", slow=is_slow):
            batch = next(batches)
        waited = time.monotonic() - started
        with session.doing(f"training step {at.step}", "train", slow=is_slow):
            # This comes first, so that no collective stands between an update and its records.
            samples = self._global_indices(at, batch.indices) if self._options.log_samples else []
            stopwatch = self._stragglers.stopwatch(at, waited) if is_timed else None
            session.before_step(at)
            self._batch_norm.before_step(at, batch)
            result, votes = self._replica.train_on(at.phase, batch, self._own_votes(), stopwatch)
            self._pacer.add(result)
            self._queued.append((at, samples))
            # A GPU would be idle if the host waited for the step that it has just queued.
            self._pacer.wait(leaving=int(self._cluster.device.is_gpu))
        self._run.step += 1
        session.is_saved = False
        return votes

    def _report_steps(self) -> None:
        """Logs the steps that the pacer has waited for, and ends the run if they show that it has diverged."""
        session = self._session
        for metrics in self._pacer.take_finished():
            at, samples = self._queued.popleft()
            self._skipped_in_a_row = int(metrics["skipped_in_a_row"])
            session.skipped_steps = int(metrics["skipped_steps"])
            if self._options.log_samples:
                session.report({"kind": "samples", "step": at.step, "indices": samples})
            record = self._recorder.record(at, metrics)
            session.report(record)
            if session.is_logged(record):
                self._mention_skips()
            scaling = self._replica.learner.scaling
            check_steps(self._plan, scaling, metrics["loss_scale"], at.step + 1, self._skipped_in_a_row)

    def _catch_up(self) -> None:
        """Waits for the device, and reports every step so far."""
        with self._session.doing(f"training step {self._run.step - 1}", "train"):
            self._pacer.wait()
        self._report_steps()

    def _between_steps(self, votes: Votes) -> Outcome | None:
        """Evaluates and saves if either is due. Returns the outcome if the run has ended, and otherwise None."""
        run = self._run
        session = self._session
        stop = votes.stop
        session.raise_if_failed()
        if self._queued and (stop or self._pauses(votes)):
            self._catch_up()
        if self._goals.evaluation_is_due(run) and not stop:
            stop = not self._evaluate()
        outcome = self._outcome(stop)
        # Write the details before the checkpoint, because a restart from that checkpoint would not evaluate again.
        if (scores := session.scores) and (run.is_best if run.default_checkpoint() == "best" else outcome):
            job = self._replica.job
            tick = self._cluster.pulse.tick
            session.keep_details(lambda: find_details(scores, job.class_names, job.evaluation_source(), run.step, tick))
        session.scores = None
        # Skip periodic checkpoints while steps are being skipped, because they would only replace the last good ones.
        if not session.is_saved and (
            outcome or run.is_best or (self._save_is_due(votes) and not self._skipped_in_a_row)
        ):
            self._save()
        if outcome:
            with session.doing("saving", "save", slow=True):
                session.saver.wait()
                self._cluster.barrier()
        return outcome

    def _pauses(self, votes: Votes) -> bool:
        """Whether training is about to pause for an evaluation, a checkpoint or its end."""
        is_last = self._run.step == self._goals.last_step
        return is_last or self._goals.evaluation_is_due(self._run) or self._save_is_due(votes)

    def _outcome(self, stop: bool) -> Outcome | None:
        if self._goals.target_is_met(self._run):
            return Outcome("done", "the target accuracy", met_target=True)
        if self._run.step == self._plan.total_steps and not self._goals.evaluation_is_due(self._run):
            return Outcome("done", "the end of the table")
        if self._goals.is_on_plateau(self._run):
            return Outcome("done", "a plateau")
        if stop:
            reasons = self._cluster.allgather(self._session.stop.reason)
            return Outcome("stopped", next(filter(None, reasons), "the callback"), EXIT_STOPPED)
        return Outcome("stopped", "--max_steps") if self._run.step >= self._goals.last_step else None

    def _evaluate(self) -> bool:
        """Evaluates and reports the scores. Returns False if interrupted by a stop; the resumed run evaluates first."""
        session = self._session
        with session.doing("evaluating", "eval"):
            evaluated = evaluate_all(self._replica, self._batch_norm, session.wants_to_stop)
        if evaluated is None:
            return False
        session.scores, others = evaluated
        record = note_evaluation(self._run, self._replica.job, session.scores, others, session.clock.total)
        session.is_saved = False
        session.report(record)
        return True

    def _save_is_due(self, votes: Votes) -> bool:
        step = self._run.step
        every = self._options.save_checkpoints_steps
        return votes.save or (step > 0 and (step % every == 0 if every else self._plan.completes_period(step, 1)))

    def _save(self) -> None:
        session = self._session
        with session.doing("saving", "save", slow=True):
            tensors = self._batch_norm.checkpoint_tensors()
            session.note_slow_rank(self._stragglers.compare())
            self._run.clock = session.clock.reading()
            self._run.goodput = session.goodput.reading()
            session.saver.save(self._run, tensors, session.journal.metrics())
        session.is_saved = True
        session.saved_at = time.monotonic()

    def _own_votes(self) -> Votes:
        session = self._session
        seconds = 60 * self._options.save_checkpoints_minutes or sys.float_info.max
        regroup = bool(session.member and session.member.must_regroup) or self._run.step == self._regroup_at
        return Votes(session.wants_to_stop(), time.monotonic() - session.saved_at >= seconds, regroup)

    def _mention_skips(self) -> None:
        """Reports newly skipped steps, since they are lost training.

        Nothing is reported with a dynamic loss scale, which overflows now and then by design."""
        scaling = self._replica.learner.scaling
        if (new := self._session.skipped_steps - self._mentioned_skips) and not scaling.is_dynamic:
            advice = " A lower --loss_scale may help." if scaling.initial > 1 else ""
            self._session.journal.tell(f"{new} step(s) were not finite and were skipped.{advice}")
        self._mentioned_skips = self._session.skipped_steps

    def _global_indices(self, at: PlannedStep, own_indices: tf.Tensor) -> list[int]:
        """Returns the samples that the ranks' pipelines delivered, in the order of the global batch."""
        own = np.stack([positions_of(self._replica.micro_batches(at.phase)), own_indices.numpy()])
        places, indices = np.hstack(self._cluster.allgather(own))
        return indices[np.argsort(places)].tolist()
