"""Runs one evaluation during training: the main set, the raw weights if there is an EMA, and the named sets."""

import time
from collections.abc import Callable
from typing import Any

from hvdtrain.metrics.findings import Scores
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.job import Job
from hvdtrain.runs.logs import Record
from hvdtrain.strategy.table import Plateau
from hvdtrain.training.divergence import check_evaluation
from hvdtrain.training.precise_bn import PreciseBN
from hvdtrain.training.replica import Replica


def evaluate_all(
    replica: Replica, batch_norm: PreciseBN, wants_to_stop: Callable[[], bool]
) -> tuple[Scores, dict[str, Any]] | None:
    """Returns the main scores, and the record's fields for the other scores. Returns None if interrupted by a stop."""
    weights = batch_norm.weights()
    if (scores := replica.evaluator.evaluate(weights, wants_to_stop)) is None:
        return None
    others: dict[str, Any] = {}
    if replica.learner.state.ema and replica.job.table.eval.raw_weights:
        if (raw := replica.evaluator.evaluate(batch_norm.weights("model"), wants_to_stop)) is None:
            return None
        others["raw"] = raw.summary()
    for name, evaluator in replica.named_evaluators.items():
        if (named := evaluator.evaluate(weights, wants_to_stop)) is None:
            return None
        others.setdefault("sets", {})[name] = named.summary() | evaluator.subset_field
    return scores, others


def note_evaluation(run: RunState, job: Job, scores: Scores, others: dict[str, Any], seconds: float) -> Record:
    """Updates the run's latest and best scores, and returns the evaluation's record."""
    result = scores.summary()
    check_evaluation(result, run.step)
    previous = run.evaluation or {}
    epoch = job.plan.epochs_after(run.step)
    metric = job.metric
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
    run.worst_classes = scores.worst_classes(job.class_names)
    if result[metric] is None:  # a user's metric was NaN, which counts neither as an improvement nor towards a plateau
        run.evaluation |= {"plateau": previous["plateau"]} if "plateau" in previous else {}
        return run.evaluation
    if plateau := job.table.eval.plateau:
        run.evaluation["plateau"] = follow_plateau(plateau, previous.get("plateau"), metric, result[metric], epoch)
    if run.best is None or run.best.get(metric) is None or _gain(metric, run.best[metric], result[metric]) > 0:
        run.best = {"step": run.step, **result}
    return run.evaluation


def follow_plateau(
    plateau: Plateau, so_far: dict[str, Any] | None, metric: str, score: float, epoch: float
) -> dict[str, Any]:
    """Returns the score to beat, and the number of evaluations that have failed to beat it.

    Small improvements accumulate until they exceed `min_delta`."""
    if so_far is None or _gain(metric, so_far["score"], score) > plateau.min_delta + 1e-12:
        return {"score": score, "waited": 0}
    return so_far | {"waited": so_far["waited"] + (epoch > plateau.after_epoch)}


def _gain(metric: str, before: float, now: float) -> float:
    return before - now if metric == "loss" else now - before
