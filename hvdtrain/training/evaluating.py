"""One evaluation of a run: the table's set, the raw weights beside their average, and the named sets."""

import time
from collections.abc import Callable
from typing import Any

from hvdtrain.engine.engine import Engine
from hvdtrain.metrics.findings import Scores
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.strategy.table import Plateau
from hvdtrain.training.divergence import check_evaluation


def evaluate_all(engine: Engine, wants_to_stop: Callable[[], bool]) -> tuple[Scores, dict[str, Any]] | None:
    """The main scores, and the record's fields for the others. None if a stop cut any of them short."""
    weights = engine.batch_norm.weights("ema" if engine.state.ema else "model")
    if (scores := engine.evaluator.evaluate(weights, wants_to_stop)) is None:
        return None
    others: dict[str, Any] = {}
    if engine.state.ema and engine.job.table.eval.raw_weights:
        if (raw := engine.evaluator.evaluate(engine.batch_norm.weights("model"), wants_to_stop)) is None:
            return None
        others["raw"] = raw.summary()
    for name, evaluator in engine.named_evaluators.items():
        if (named := evaluator.evaluate(weights, wants_to_stop)) is None:
            return None
        others.setdefault("sets", {})[name] = named.summary() | evaluator.subset_field
    return scores, others


def note_evaluation(run: RunState, engine: Engine, scores: Scores, others: dict[str, Any], seconds: float) -> None:
    job, result, previous = engine.job, scores.summary(), run.evaluation or {}
    check_evaluation(result, run.step)
    epoch, metric, plateau = job.plan.epochs_after(run.step), job.metric, job.table.eval.plateau
    run.evaluation = {
        "kind": "eval",
        "step": run.step,
        "epoch": epoch,
        **result,
        **others,
        "only_answer": scores.only_answer(job.class_names, job.class_shares),
        "number": previous.get("number", 0) + 1,
        "seconds": seconds,
        "time": time.strftime("%Y-%m-%d %H:%M:%S"),
    }
    if plateau:
        run.evaluation["plateau"] = follow_plateau(plateau, previous.get("plateau"), metric, result[metric], epoch)
    run.worst_classes = scores.worst_classes(job.class_names)
    if run.best is None or run.best.get(metric) is None or _gain(metric, run.best[metric], result[metric]) > 0:
        run.best = {"step": run.step, **result}


def follow_plateau(
    plateau: Plateau, so_far: dict[str, Any] | None, metric: str, score: float, epoch: float
) -> dict[str, Any]:
    """The score to beat, and how many evaluations have failed to. Small gains add up until they pass `min_delta`."""
    if so_far is None or _gain(metric, so_far["score"], score) > plateau.min_delta + 1e-12:
        return {"score": score, "waited": 0}
    return so_far | {"waited": so_far["waited"] + (epoch > plateau.after_epoch)}


def _gain(metric: str, before: float, now: float) -> float:
    return before - now if metric == "loss" else now - before
