"""Formats a tuned table as commented YAML, and as the output of `--json`."""

import textwrap
from collections.abc import Iterator
from typing import Any

from hvdtrain.strategy.loading import table_from_values
from hvdtrain.strategy.writing import table_lines
from hvdtrain.terminal import duration
from hvdtrain.tuning.tuner import Request, Tuned

_WIDTH = 118
_REASONS = {
    "ranks": "the global batch is ranks x batch_size, however many ranks run",
    "precision": "this CPU has bf16 instructions; use fp32 on a CPU without them",
    "sampling": "classes are drawn equally often: the largest has {imbalance:.3g} times the images of the smallest",
    "crop_area": "the smallest share of an image that a crop keeps; lower it only if small crops still show the class",
    "flip": "mirroring reduces overfitting; use it unless mirroring changes the class, as with left and right arrows",
    "batch_size": "per rank; longer runs get larger batches",
}


def table_text(tuned: Tuned, request: Request) -> str:
    recipe = tuned.recipe
    machine = tuned.recipe.machine
    lines = _comment(
        f"Tuned for a budget of {duration(request.budget)} on {machine.ranks} rank(s), each with {machine.name}, and "
        f"{recipe.data.images:,} images of {recipe.data.classes:,} classes."
    )
    lines += _comment(f"Predicted time: {duration(tuned.seconds)} for {tuned.steps:,} steps, start-up included.")
    lines += ["#", "#   size  batch  images/s  memory   compiling", *_speed_rows(tuned), "#"]
    lines += [*_comment(describe_sizes(tuned)), *_comment(describe_rate(tuned, request))]

    def reason(key: str) -> str | None:
        is_ours = key in _REASONS and key not in recipe.given | recipe.given.get("every_phase", {})
        return _REASONS[key].format(imbalance=recipe.data.imbalance) if is_ours else None

    lines += table_lines(tuned.values, reason)
    return "\n".join(lines) + "\n"


def document(tuned: Tuned, request: Request) -> dict[str, Any]:
    return {
        "budget_seconds": request.budget,
        "predicted_seconds": tuned.seconds,
        "tuning_seconds": tuned.spent,
        "model": tuned.values["model"],
        "steps": tuned.steps,
        "epochs": tuned.values["phases"][-1]["epoch"][1],
        "sizes": list(dict.fromkeys(stage.size for stage in tuned.stages)),
        "global_batch": tuned.recipe.global_batch,
        "lr": tuned.rate,
        "trials": [{"lr": rate, "loss": loss} for rate, loss in sorted(tuned.trials.items())],
    }


def describe_sizes(tuned: Tuned) -> str:
    *earlier, last = (stage.size for stage in tuned.stages)
    if tuned.why_fixed is None:
        return f"The size grows from {' and '.join(map(str, earlier))} to {last} px."
    words = f"A fixed size of {last} px is best here: {tuned.why_fixed}."
    if tuned.recipe.trains_backbone:
        return words
    cause = "images" if tuned.recipe.has_time_for_backbone else "seconds"
    return f"{words} Only the head is trained: there are too few {cause} for the rest."


def describe_augmentation(tuned: Tuned) -> str:
    phase = table_from_values(tuned.values).phases[-1]
    if phase.flip:
        return "Pictures are mirrored at random. If that can change their class, give --set every_phase.flip=false."
    if phase.crop_area[0] < 1:
        return "Pictures are cropped at random, and not mirrored."
    return (
        "Pictures are neither cropped nor mirrored, which could change their class. If it cannot, --set "
        "every_phase.crop_area=0.5 --set every_phase.flip=true may score higher."
    )


def describe_rate(tuned: Tuned, request: Request) -> str:
    words = f"The highest rate, {tuned.rate:g}, "
    if request.rate:
        return words + "was given."
    if not tuned.trials:
        return words + "is the usual one: trials would not repay their time here."
    losses = ", ".join(
        f"{rate:g}: {'diverged' if loss is None else format(loss, '.3f')}"
        for rate, loss in sorted(tuned.trials.items())
    )
    return (
        f"{words}weighs the usual {tuned.recipe.usual_rate:g} against the losses after trials of "
        f"{tuned.trial_steps:,} steps ({losses})."
    )


def _speed_rows(tuned: Tuned) -> Iterator[str]:
    for shape, speed in sorted(tuned.costs.speeds.items()):
        rate = shape.batch * tuned.recipe.slices / speed.seconds
        notes = ["  head alone" if shape.frozen else "", f"  split in {speed.parts}" if speed.parts > 1 else ""]
        figures = (
            f"{shape.size:>4}  {shape.batch:>5}  {rate:>8,.0f}  {speed.memory / 1e9:>4.1f} GB  {speed.compile:>7.1f} s"
        )
        yield f"#   {figures}{''.join(notes)}"


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(text, _WIDTH)]
