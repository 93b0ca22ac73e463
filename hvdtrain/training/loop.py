"""The training loop."""

import time
from contextlib import closing

from hvdtrain.engine.allreduce import Votes
from hvdtrain.engine.engine import Engine
from hvdtrain.engine.pacing import Pacer
from hvdtrain.errors import EXIT_STOPPED
from hvdtrain.metrics.findings import Scores, find_details
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.training.divergence import Diverged, check_steps
from hvdtrain.training.evaluating import evaluate_all, note_evaluation
from hvdtrain.training.reporting.steps import StepReporter
from hvdtrain.training.run_record import RunRecord
from hvdtrain.training.stopping import Goals, Outcome


class Loop:
    """Every decision here follows from the step, the shared state or the votes, so all ranks take the same."""

    def __init__(self, engine: Engine, run: RunState, record: RunRecord) -> None:
        self._engine, self._run, self._record = engine, run, record
        self._plan, self._cluster, self._options = engine.job.plan, engine.cluster, record.options
        self._goals = Goals(self._plan, self._options)
        self._saved_at = time.monotonic()

    def run(self) -> Outcome:
        try:
            return self._run_steps()
        except Diverged as divergence:
            self._record.fail_as_diverged(divergence)

    def _run_steps(self) -> Outcome:
        engine, run, record = self._engine, self._run, self._record
        votes = Votes(stop=any(self._cluster.allgather(record.wants_to_stop())))
        if outcome := self._between_steps(votes):
            return outcome

        steps = range(run.step, self._goals.last_step)
        pacer = Pacer()
        reporter = StepReporter(engine, self._options, record.clock, record.journal, pacer, steps)
        with closing(engine.batches(steps)) as batches, closing(pacer), reporter:
            while not outcome:
                at = self._plan.at(run.step)
                is_first = at.step in (steps.start, at.phase.start_step)  # workers start, and caches are cold
                with record.doing("reading data", "input", slow=is_first):
                    batch = next(batches)
                with record.doing(f"training step {at.step}", "train", slow=is_first):
                    votes = self._own_votes()
                    reporter.before_step(at)
                    engine.batch_norm.before_step(at, batch)
                    result, votes = engine.train_on(at.phase, batch, votes)
                    previous = pacer.follow(result)
                if previous:
                    record.skipped_steps += previous.skipped_in_a_row > 0
                    check_steps(engine, at.step, int(previous.skipped_in_a_row))
                reporter.after_step(at, batch, previous)
                run.step, record.is_saved = run.step + 1, False
                outcome = self._between_steps(votes)
        return outcome

    def _between_steps(self, votes: Votes) -> Outcome | None:
        run, stop = self._run, votes.stop
        self._record.raise_if_failed()
        if run.step == self._goals.last_step:
            self._record.skipped_steps = int(self._engine.state.counters["skipped"].numpy())
            check_steps(self._engine, run.step, self._skipped_in_a_row())
        scores = None
        if self._goals.evaluation_is_due(self._run) and not stop:
            scores = self._evaluate()
            stop = scores is None
        outcome = self._outcome(stop)
        # The details come before the checkpoint, after which a restart would find nothing left to do.
        if scores and (run.is_best if run.default_checkpoint() == "best" else outcome):
            job, tick = self._engine.job, self._cluster.pulse.tick
            self._record.keep_details(
                lambda: find_details(scores, job.class_names, job.evaluation_source(), run.step, tick)
            )
        if not self._record.is_saved and (outcome or self._save_is_due(votes)):
            self._save()
        if outcome:
            with self._record.doing("saving", "save", slow=True):
                self._record.saver.wait()
                self._cluster.allgather(None)
        return outcome

    def _outcome(self, stop: bool) -> Outcome | None:
        if self._goals.target_is_met(self._run):
            return Outcome("done", "the target accuracy", met_target=True)
        if self._run.step == self._plan.total_steps and not self._goals.evaluation_is_due(self._run):
            return Outcome("done", "the end of the table")
        if self._goals.is_on_plateau(self._run):
            return Outcome("done", "a plateau")
        if stop:
            reasons = self._cluster.allgather(self._record.stop.reason)
            return Outcome("stopped", next(filter(None, reasons), "the callback"), EXIT_STOPPED)
        return Outcome("stopped", "--max_steps") if self._run.step >= self._goals.last_step else None

    def _evaluate(self) -> Scores | None:
        """None if a stop cut it short; the resumed run then starts with it."""
        engine, run, record = self._engine, self._run, self._record
        with record.doing("evaluating", "eval"):
            evaluated = evaluate_all(engine, record.wants_to_stop)
        if evaluated is None:
            return None
        note_evaluation(run, engine, *evaluated, record.clock.total)
        assert run.evaluation is not None
        record.is_saved = False
        record.journal.log(run.evaluation)
        record.journal.plot(run.evaluation)
        return evaluated[0]

    def _save_is_due(self, votes: Votes) -> bool:
        step, every = self._run.step, self._options.save_checkpoints_steps
        if self._run.is_best:
            return True
        on_schedule = step > 0 and (step % every == 0 if every else self._plan.completes_period(step, 1))
        # While steps are being skipped, new checkpoints would only push out the last good ones.
        return (on_schedule or votes.save) and not self._skipped_in_a_row()

    def _skipped_in_a_row(self) -> int:
        return int(self._engine.state.counters["skipped_in_a_row"].numpy())

    def _save(self) -> None:
        with self._record.doing("saving", "save", slow=True):
            tensors = self._engine.batch_norm.checkpoint_tensors()
            self._run.clock = self._record.clock.reading()
            self._record.saver.save(self._run, tensors, self._record.journal.metrics())
        self._record.is_saved, self._saved_at = True, time.monotonic()

    def _own_votes(self) -> Votes:
        minutes = self._options.save_checkpoints_minutes
        return Votes(self._record.wants_to_stop(), save=0 < 60 * minutes <= time.monotonic() - self._saved_at)
