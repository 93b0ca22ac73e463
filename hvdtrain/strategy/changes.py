"""Checks what may differ between the table that a run started with and the table that resumes it."""

import math

from hvdtrain.strategy.plan import Plan
from hvdtrain.strategy.table import Phase, Table

# These keys say how steps are computed or scored, so they may change for the remaining steps.
_FREE_KEYS = {"format", "phases", "eval", "precision", "loss_scale", "xla", "compression"}
_SCHEDULE_KEYS = {"epoch", "lr", "lr_method", "lr_power", "lr_span", "lr_every", "momentum"}


def changes_to_the_past(
    old: Plan, new: Plan, steps_done: int, has_diverged: bool = False, is_multi_label: bool = False
) -> list[str]:
    """Returns the differences between two plans that would have altered any of the first `steps_done` steps.

    A run that has diverged cannot continue unchanged, so it may change its learning rates and clip_norm."""
    free_keys = _FREE_KEYS | ({"clip_norm"} if has_diverged else set())
    # Release 0.1 accepted and ignored these.
    free_keys |= old.table.unused_keys().keys() & new.table.unused_keys().keys()
    if new.table.loss == "softmax" and new.table.target_threshold is None and not is_multi_label:
        free_keys.add("target_threshold")
    changes = _differences(old.table, new.table, set(Table.model_fields) - free_keys, "")
    compared = set()
    for step in range(min(steps_done, new.total_steps) if old.table.phases != new.table.phases else 0):
        was = old.at(step)
        now = new.at(step)
        pair = (was.phase.index, now.phase.index)
        same = (
            (was.epoch, was.position) == (now.epoch, now.position)
            and (has_diverged or math.isclose(was.lr, now.lr, rel_tol=1e-12))
            and math.isclose(was.momentum, now.momentum, rel_tol=1e-12)
        )
        if same and pair in compared:
            continue
        compared.add(pair)
        keys = set(Phase.model_fields) - (_SCHEDULE_KEYS if same else set())
        label = f"phase {now.phase.index + 1} (which step {step} ran) "
        if found := _differences(was.phase.settings, now.phase.settings, keys, label):
            return changes + found
    if new.total_steps < steps_done:
        changes.append(f"the table now ends at step {new.total_steps}, and the run is at step {steps_done}")
    return changes


def _differences(old: Table | Phase, new: Table | Phase, keys: set[str], label: str) -> list[str]:
    was = old.model_dump(mode="json")
    now = new.model_dump(mode="json")
    return [f"{label}{key}: was {was[key]}, now {now[key]}" for key in sorted(keys) if was[key] != now[key]]
