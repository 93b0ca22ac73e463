"""What is said about each step: log lines, TensorBoard points, the progress bar and the profile."""

import time
from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.engine.engine import Engine
from hvdtrain.engine.pacing import Pacer
from hvdtrain.engine.update import Reading
from hvdtrain.input.training_batches import Batch
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.mirrored_folder import folder_to_work_in
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.plan import PlannedStep
from hvdtrain.terminal import Progress
from hvdtrain.training.reporting.journal import Journal
from hvdtrain.training.reporting.meter import Meter, progress_detail

_SECONDS_BETWEEN_DETAILS = 2


class StepReporter(ExitStack):
    def __init__(
        self, engine: Engine, options: TrainOptions, clock: Clock, journal: Journal, pacer: Pacer, steps: range
    ) -> None:
        super().__init__()
        self._engine, self._options, self._clock, self._journal = engine, options, clock, journal
        self._plan, self._pacer = engine.job.plan, pacer
        self._log_meter, self._bar_meter = Meter(clock), Meter(clock)
        self._detail, self._detail_time = "", time.monotonic()
        self._decay_term: tf.Tensor | None = None
        self._profiling = self.enter_context(ExitStack())
        self._skipped = int(engine.state.counters["skipped"].numpy())
        self._bar = None
        if engine.cluster.rank == 0 and options.verbosity:
            self._bar = self.enter_context(Progress("step", self._plan.total_steps, steps.start, time_left=False))

    def before_step(self, at: PlannedStep) -> None:
        self._decay_term = self._engine.step.decay_term() if self._displays(at) or self._plots(at) else None
        span = self._options.profile_batches
        if span and at.step == span[0] and self._engine.cluster.rank == 0 and self._options.log_dir:
            self._profiling.enter_context(
                tf.profiler.experimental.Profile(str(folder_to_work_in(self._options.log_dir).profiles))
            )

    def after_step(self, at: PlannedStep, batch: Batch, previous: Reading | None) -> None:
        self._log_meter.count(at.phase.global_batch)
        self._bar_meter.count(at.phase.global_batch)
        if self._options.profile_batches and at.step == self._options.profile_batches[1]:
            with self._engine.cluster.pulse.doing("writing the profile", slow=True):
                self._profiling.close()
        if self._options.log_samples:
            self._journal.log({"kind": "samples", "step": at.step, "indices": self._global_indices(at, batch)})
        if self._decay_term is not None:
            record = self._record(at, self._read(), float(self._decay_term))
            if self._displays(at):
                self._journal.log(record)
                self._mention_skips(record["skipped_steps"])
            if self._plots(at):
                self._journal.plot(record)
        if self._bar:
            if previous and time.monotonic() - self._detail_time > _SECONDS_BETWEEN_DETAILS:
                self._detail = progress_detail(self._plan, at, previous, *self._bar_meter.read())
                self._detail_time = time.monotonic()
            self._bar.advance(detail=self._detail)

    def _mention_skips(self, skipped: int) -> None:
        """A dynamic scale overflows now and then by design. Otherwise, skipped steps are lost training."""
        if skipped > self._skipped and not self._engine.execution.scaling.is_dynamic:
            advice = " A lower --loss_scale may help." if self._engine.execution.scaling.initial > 1 else ""
            self._journal.tell(f"{skipped - self._skipped} step(s) were not finite and were skipped.{advice}")
        self._skipped = skipped

    def _displays(self, at: PlannedStep) -> bool:
        every = self._options.display_every
        return self._is_due(at, min(100, self._plan.total_steps // 40 or 1) if every is None else every)

    def _plots(self, at: PlannedStep) -> bool:
        return self._options.tensorboard and self._is_due(at, self._options.save_summary_steps)

    def _is_due(self, at: PlannedStep, every: int) -> bool:
        if every == 0:
            return self._plan.completes_period(at.step + 1, 1)
        return at.step % every == 0 or at.step + 1 == self._plan.total_steps

    def _read(self) -> Reading:
        with self._clock.timing("train"):  # the GPU may still be working on this step
            return self._pacer.catch_up()

    def _record(self, at: PlannedStep, scores: Reading, decay_term: float) -> dict[str, Any]:
        speed, wait = self._log_meter.read()
        return {
            "kind": "train",
            "step": at.step,
            "epoch": at.fractional_epoch,
            "phase": at.phase.index + 1,
            "loss": scores.loss,
            "total_loss": scores.loss + decay_term,
            "top1": scores.top1,
            "top5": scores.top5,
            "lr": at.lr,
            "batch_size": at.phase.settings.batch_size,
            "global_batch": at.phase.global_batch,
            "image_size": list(at.phase.settings.image_size),
            "images_per_second": speed,
            "input_wait": wait,
            "loss_scale": float(self._engine.state.loss_scale.numpy()),
            "skipped_steps": int(self._engine.state.counters["skipped"].numpy()),
            "seconds": self._clock.total,
        }

    def _global_indices(self, at: PlannedStep, batch: Batch) -> list[int]:
        """As the pipelines delivered them, in the order of the global batch."""
        offsets = [
            micro_batch.offset + np.arange(micro_batch.size) for micro_batch in self._engine.micro_batches(at.phase)
        ]
        own = np.stack([np.concatenate(offsets), batch.indices.numpy()])
        places, indices = np.hstack(self._engine.cluster.allgather(own))
        return indices[np.argsort(places)].tolist()
