"""Describes evaluation metrics in sentences."""

from collections.abc import Mapping
from typing import Any

_WORTH_TELLING_APART = 0.005


def describe_scores(scores: Mapping[str, Any]) -> str:
    if "map" in scores:
        return f"mAP {scores['map']:.2%}, F1 {scores['f1']:.2%} on {scores['count']:,} samples."
    top1 = scores["top1"]
    top5 = scores["top5"]
    words = f"top-1 {top1:.2%}, top-5 {top5:.2%} (errors {1 - top1:.2%} and {1 - top5:.2%})"
    words += f" on {scores['count']:,} samples."
    if "top1_low" in scores:
        words += f" Top-1's 95% interval is {describe_interval(scores)}."
    if abs(scores.get("balanced_top1", top1) - top1) >= _WORTH_TELLING_APART:
        words += f" With every class counting the same, top-1 is {scores['balanced_top1']:.2%}."
    return words


def describe_interval(scores: Mapping[str, Any]) -> str:
    return f"{scores['top1_low']:.1%} to {scores['top1_high']:.1%}"


def describe_earlier_best(summary: Mapping[str, Any]) -> str:
    """Returns a sentence, with a leading space, if the run's model is not the one that was evaluated last."""
    if summary["default_checkpoint"] != "best" or (best := summary["best"])["step"] == summary["eval_step"]:
        return ""
    return f" The run's model is the best one, of step {best['step']}: {describe_scores(best)}"


def describe_raw(average: Mapping[str, Any], raw: Mapping[str, Any]) -> str:
    key, name = ("map", "mAP") if "map" in raw else ("top1", "top-1")
    words = f"the raw weights have {name} {raw[key]:.2%}"
    if raw[key] - average[key] >= _WORTH_TELLING_APART:
        return words + ", and eval, predict and export take them with --raw_weights."
    return words + "."


def describe_only_answer(only: Mapping[str, Any]) -> str:
    answer = f"it answers {only['name']!r} for {only['share']:.1%} of the images"
    if only["is_majority"]:
        return (
            f"The model has only learned the majority class: {answer}. "
            "Set class_weights: balanced in the table, or train for longer."
        )
    return f"The model has not learned to tell the classes apart: {answer}. Train for longer, or at another rate."
