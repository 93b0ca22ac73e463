"""Turns a step's metrics into its `train` record, and says which records are kept at a given interval."""

from hvdtrain.engine.pacing import StepMetrics
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.logs import Record
from hvdtrain.strategy.plan import Plan, PlannedStep


class Every:
    """A filter that keeps every evaluation record, and the records of every nth training step and the last step."""

    def __init__(self, steps: int | None, plan: Plan) -> None:
        """With `steps` 0, keeps the last step of each epoch. With None, keeps about 40 steps, at most 100 apart."""
        self._steps = min(100, plan.total_steps // 40 or 1) if steps is None else steps
        self._plan = plan

    def __call__(self, record: Record) -> bool:
        if record["kind"] != "train":
            return record["kind"] == "eval"
        if self._steps == 0:
            return self._plan.completes_period(record["step"] + 1, 1)
        return record["step"] % self._steps == 0 or record["step"] + 1 == self._plan.total_steps


class StepRecorder:
    """Builds each step's record.

    Speed and input wait are measured since the last logged step, and exclude evaluations and saves."""

    def __init__(self, clock: Clock, is_logged: Every) -> None:
        self._clock = clock
        self._is_logged = is_logged
        self._images = 0
        self._since = clock.reading()

    def record(self, at: PlannedStep, metrics: StepMetrics) -> Record:
        now = self._clock.reading()
        waited = now["input"] - self._since["input"]
        seconds = max(waited + now["train"] - self._since["train"], 1e-9)
        self._images += at.phase.global_batch
        record = {
            "kind": "train",
            "step": at.step,
            "epoch": at.fractional_epoch,
            "phase": at.phase.index + 1,
            "loss": metrics["loss"],
            "total_loss": metrics["loss"] + metrics["l2_penalty"],
            **{name: value for name, value in metrics.items() if name not in ("l2_penalty", "skipped_in_a_row")},
            "skipped_steps": int(metrics["skipped_steps"]),
            "lr": at.lr,
            "batch_size": at.phase.settings.batch_size,
            "global_batch": at.phase.global_batch,
            "image_size": list(at.phase.settings.image_size),
            "images_per_second": self._images / seconds,
            "input_wait": waited / seconds,
            "seconds": self._clock.total,
        }
        if self._is_logged(record):
            self._images = 0
            self._since = now
        return record
