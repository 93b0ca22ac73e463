"""Stops a run whose loss, gradients or weights are no longer finite. All ranks detect this at the same step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hvdtrain.engine.learner import LossScale
from hvdtrain.runs.checkpoint_store import CheckpointStore
from hvdtrain.strategy.plan import Plan

_MAX_SKIPPED_IN_A_ROW = 20  # enough for a dynamic loss scale to fall from its initial value to 1
_GENTLER = (
    "Lower the learning rate, warm up for longer or set clip_norm, and run the command again, without --clear_log."
)


class Diverged(Exception):
    def __init__(self, cause: str, advice: str = _GENTLER, ruined_at: int | None = None) -> None:
        """`ruined_at` is the first step whose weights already cause the divergence."""
        super().__init__(cause)
        self._advice = advice
        self._ruined_at = ruined_at

    def explain(self, checkpoints: CheckpointStore) -> str:
        saved = checkpoints.describe()
        if ruined := [it.name for step, it in checkpoints.listing() if self._ruined_at and step >= self._ruined_at]:
            saved += f" The weights in {' and '.join(ruined)} are finite but already give this: go back by deleting it."
        return f"{self} {saved} {self._advice}"


def check_steps(plan: Plan, scaling: LossScale, scale: float, steps_done: int, skipped: int) -> None:
    """Raises `Diverged` if too many steps in a row were skipped. `skipped` counts those among the latest steps."""
    if skipped < min(_MAX_SKIPPED_IN_A_ROW, plan.total_steps):
        return
    if scaling.is_dynamic and scale > 1 and steps_done < plan.total_steps:
        return  # the dynamic loss scale is still falling
    cause = (
        f"the loss or its gradients were NaN or infinite in each of steps {steps_done - skipped} to {steps_done - 1}, "
        "which were all skipped."
    )
    if scale > 1 and not scaling.is_dynamic:
        raise Diverged(
            cause,
            f"The static loss scale of {scale:g} may overflow fp16: resume with a lower --loss_scale, or with "
            "--loss_scale dynamic. If that does not help, lower the learning rate.",
        )
    raise Diverged(cause, ruined_at=steps_done - skipped)


def check_evaluation(result: dict[str, Any], step: int) -> None:
    if result["loss"] is None:
        raise Diverged(f"the model's outputs are NaN or infinite in the evaluation at step {step}.", ruined_at=step)


def check_tensors(tensors: Mapping[str, np.ndarray], step: int) -> None:
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise Diverged(f"{name} is NaN or infinite at step {step}, which was therefore not saved.")
