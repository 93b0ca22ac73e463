"""Finds, reads and validates a strategy table. Every error names the file and the line."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.locations import pipelines_dir, user_path
from hvdtrain.strategy.model_names import DEFAULT_MODEL, FROM_WEIGHTS, names_its_model
from hvdtrain.strategy.syntax import Document, KeyPath, parse
from hvdtrain.strategy.table import (
    DISTILL_FEATURES,
    UNLABELLED,
    Evaluation,
    NamedSet,
    Phase,
    Plateau,
    RandAugment,
    Section,
    Synthetic,
    Table,
)
from hvdtrain.strategy.user_code import RESERVED_FIELDS, short_name
from hvdtrain.strategy.values import means_nothing
from hvdtrain.text_files import read_text

MAX_TABLE_BYTES = 2**20
_MAX_SHARED_BYTES = 4 * MAX_TABLE_BYTES  # limits the size of every_phase after it is copied into each phase
_LARGEST_FP32 = 3.4e38
_SECTIONS: dict[str | int, type[Section]] = {
    "phases": Phase,
    "every_phase": Phase,
    "eval": Evaluation,
    "plateau": Plateau,
    "sets": NamedSet,
    "randaugment": RandAugment,
    "synthetic": Synthetic,
}


def shipped_tables() -> dict[str, Path]:
    return {path.stem: path for path in sorted(pipelines_dir().glob("*.yaml"))}


def load_table(name_or_file: str | Path) -> Table:
    path = user_path(name_or_file)
    shipped = shipped_tables()
    # Folders are ignored, because a data or run folder often has the same name as its table.
    if not path.exists() or path.is_dir():
        name = str(name_or_file).removesuffix(".yaml").replace("_", "-")
        if name not in shipped:
            raise InputError(
                f"--strategy {name_or_file}: is neither a file nor a shipped table.{did_you_mean(name, shipped)} "
                f"The shipped tables are {', '.join(shipped)}."
            )
        path = shipped[name]
    return checked_table(parse(read_text(path, MAX_TABLE_BYTES), str(path)))


def table_from_values(values: object) -> Table:
    """Builds a table from a dict or a list of phases. It uses the parser for files, so that the same rules apply."""
    try:
        document = parse(json.dumps(values, default=_plain), "the table")
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the table: {error}.") from None
    return checked_table(Document(document.name, document.value))


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise TypeError(f"{value!r:.80} is not a number, text, a list or a dict")


def checked_table(document: Document) -> Table:
    table = build_table(document)
    _check_rates(table)  # stored tables skip this check, because they must load in order to be corrected
    refuse_unused_keys(table)
    return table


def stored_table(values: Mapping[str, Any]) -> Table:
    """Rebuilds a table from `Table.to_json`. A stored table without `bn_statistics` was run with moving averages."""
    return build_table(Document("the stored table", {"bn_statistics": "moving", **values}))


def build_table(document: Document) -> Table:
    if isinstance(document.value, list):
        lines = {("phases", *path): line for path, line in document.lines.items()}
        document = Document(document.name, {"phases": document.value}, lines)
    if not isinstance(document.value, dict):
        raise InputError(f"{document.place()}: expected a table with `phases`, or a list of phases.")
    try:
        table = Table.model_validate(_with_defaults(document))
    except ValidationError as error:
        # Report an unknown key first. A misspelt key also makes the correct key missing, and the misspelling is the
        # cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(_explain(first, document)) from None
    table._document = document
    _check_epochs(table)
    _check_combinations(table)
    _check_evaluation(table)
    _check_work_without_labels(table)
    return table


def _with_defaults(document: Document) -> dict[str, Any]:
    values = dict(document.value)
    shared = values.pop("every_phase", None) or {}
    if not isinstance(shared, dict):
        raise InputError(f"{document.place('every_phase')}: every_phase should hold keys of a phase.")
    if not means_nothing(values.get("synthetic")):
        shared = {"image_size": 1, "data_dir": ".", **shared}
    distills_features = str(values.get("task")).strip().lower().replace("-", "_") == DISTILL_FEATURES
    if distills_features:
        shared = {"prefix": UNLABELLED, **shared}
    if values.get("model", FROM_WEIGHTS) == FROM_WEIGHTS:
        values["model"] = FROM_WEIGHTS if names_its_model(values.get("pretrained")) else DEFAULT_MODEL
    phases = values.get("phases")
    evaluation = values.get("eval", {})
    if evaluation is not None and means_nothing(evaluation):  # a bare `eval:` keeps the defaults
        evaluation = {"enabled": False}
    if isinstance(phases, list) and phases and all(isinstance(phase, dict) for phase in phases):
        if len(repr(shared)) * len(phases) > _MAX_SHARED_BYTES:
            raise InputError(f"{document.place('every_phase')}: every_phase is too large for {len(phases):,} phases.")
        for index, phase in enumerate(phases):
            for key in shared.keys() - phase.keys():
                document.lines["phases", index, key] = document.lines.get(("every_phase", key), 1)
        values["phases"] = [shared | phase for phase in phases]
        try:
            last = Phase.model_validate(values["phases"][-1])
        except ValidationError:
            return values  # the error is reported when the whole table is validated
        if isinstance(evaluation or {}, dict):
            as_trained = {"image_size": last.image_size, "data_dir": last.data_dir, **last.matching_crop()}
            values["eval"] = as_trained | {"knn": distills_features or None} | (evaluation or {})
    return values


def _explain(problem: ErrorDetails, document: Document) -> str:
    location = problem["loc"]
    place = document.place(*location)
    section, keys = _section_and_keys(location)
    within = f"phase {location[1] + 1}: " if location[0] == "phases" and isinstance([*location, ""][1], int) else ""  # type: ignore[operator]
    if problem["type"] == "extra_forbidden":
        key = str(location[-1])[:80]
        hint = did_you_mean(key, [*section.model_fields, *(["every_phase"] if section is Table else [])])
        if section is Table and key in Phase.model_fields:
            hint = " It belongs in a phase, or under every_phase."
        elif section is not Table and key in Table.model_fields:
            hint = " It belongs at the top of the table."
        return f"{place}: {within}unknown key {key!r}.{hint}"
    if problem["type"] == "missing":
        return f"{place}: {within}{'.'.join(keys)} is missing."
    if keys == ["format"]:
        return f"{place}: this table is in format {problem['input']}, which needs a newer hvdtrain."
    cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
    cause += "" if cause.endswith((".", "?")) else "."
    if problem["type"] == "model_type":
        cause = "should hold `key: value` pairs."
    if not keys:
        return f"{place}: {within}{cause}"
    return f"{place}: {within}{'.'.join(keys)} is {repr(problem['input'])[:80]}, but {cause}"


def _section_and_keys(location: KeyPath) -> tuple[type[Section], list[str]]:
    """Returns the section and the keys of an error's location, without pydantic's list positions and union members."""
    section: type[Section] = Table
    keys = []
    for part in location:
        if isinstance(part, str) and part in section.model_fields:
            keys.append(part)
            section = _SECTIONS.get(part, section)
    return section, keys[1:] if keys[:1] == ["phases"] and len(location) > 1 else keys


def _check_epochs(table: Table) -> None:
    previous_end = 0.0
    for index, phase in enumerate(table.phases):
        start = phase.epoch[0]
        place = table.place("phases", index, "epoch")
        if index == 0 and start != 0:
            raise InputError(f"{place}: the first phase starts at epoch {start:g}, which leaves a gap. Start at 0.")
        if start != previous_end:
            fault = "leaves a gap after" if start > previous_end else "overlaps"
            raise InputError(
                f"{place}: phase {index + 1} starts at epoch {start:.10g} and so {fault} phase {index}, "
                f"which ends at {previous_end:.10g}. Each phase must start where the one before ends."
            )
        previous_end = phase.epoch[1]


def _check_rates(table: Table) -> None:
    for index, phase in enumerate(table.phases):
        (first, last) = phase.lr
        place = table.place("phases", index, "lr")
        if max(first, last) > _LARGEST_FP32:
            raise InputError(f"{place}: phase {index + 1}: lr {max(first, last):g} is infinite in fp32. Lower it.")
        if phase.lr_method == "exp" and math.isinf(last / first):
            raise InputError(f"{place}: phase {index + 1}: lr {first:g} is too small for an exp rate to start from.")


def refuse_unused_keys(table: Table) -> None:
    """Raises InputError for a key that would have no effect.

    A key with its default value is accepted, because strategy.json lists every key."""
    for key, reason in table.unused_keys().items():
        if getattr(table, key) != Table.model_fields[key].default:
            raise InputError(f"{table.place(key)}: {key} would be ignored: {reason}. Remove it.")


def _check_combinations(table: Table) -> None:
    for index, phase in enumerate(table.phases):
        if phase.momentum is not None and (reason := table.unused_keys().get("momentum")):
            raise InputError(f"{table.place('phases', index, 'momentum')}: momentum would be ignored: {reason}.")
        if table.task and (phase.mixup or phase.cutmix):
            key = "mixup" if phase.mixup else "cutmix"
            raise InputError(
                f"{table.place('phases', index, key)}: {key} would be ignored: the task replaces the whole objective."
            )
        if table.synthetic and (phase.has_effects or phase.cutmix or phase.flip_vertical):
            raise InputError(f"{table.place('phases', index)}: image augmentation cannot apply to synthetic vectors.")
        if phase.sampling == "balanced" and (table.synthetic or table.class_weights == "balanced"):
            cause = (
                "synthetic vectors are balanced already"
                if table.synthetic
                else "with class_weights: balanced too, a rare class would count for more than a common one"
            )
            raise InputError(f"{table.place('phases', index, 'sampling')}: sampling is balanced, but {cause}.")
    if table.synthetic and (table.mean is not None or table.std is not None):
        raise InputError(f"{table.place('synthetic')}: synthetic vectors take no mean or std.")


def _check_work_without_labels(table: Table) -> None:
    if table.distills_features and (table.synthetic or not table.teacher):
        raise InputError(f"{table.place('task')}: {DISTILL_FEATURES} needs images and a `teacher`.")
    for index, phase in enumerate(table.phases):
        if phase.prefix == UNLABELLED and (not table.task or phase.sampling == "balanced"):
            fix = "Remove `sampling`" if table.task else f"Write `task: {DISTILL_FEATURES}`, or choose another prefix"
            raise InputError(f"{table.place('phases', index, 'prefix')}: the {UNLABELLED} split has no classes. {fix}.")
    settings = table.eval
    place = table.place("eval", "knn")
    if settings.enabled and settings.prefix == UNLABELLED:
        raise InputError(f"{table.place('eval', 'prefix')}: the {UNLABELLED} split cannot be scored.")
    if settings.enabled and table.distills_features and not settings.knn:
        raise InputError(f"{place}: this student has no classifier, so only knn can score it. Or write `eval: off`.")
    if settings.knn and (not table.task or table.synthetic):
        raise InputError(f"{place}: knn scores the features of images for a `task` that trains no classifier.")
    if settings.knn and (settings.flip_average or settings.prefix == "train"):
        raise InputError(f"{place}: knn cannot average over flips, or score `train`, whose images are the voters.")


def _check_evaluation(table: Table) -> None:
    settings = table.eval
    if settings.plateau and not (settings.enabled and settings.every_epochs):
        raise InputError(
            f"{table.place('eval', 'plateau')}: a plateau shows only in evaluations during the run, and this table "
            "has none. Remove plateau, or evaluate with every_epochs above 0."
        )
    names = [short_name(name) for name in settings.metrics]
    for full_name, name in zip(settings.metrics, names, strict=True):
        if not name.isidentifier() or name in RESERVED_FIELDS or names.count(name) > 1:
            raise InputError(
                f"{table.place('eval', 'metrics')}: the metric {full_name} is logged under its function's name, and "
                f"{name!r} is taken or is not a name. Define it with `def`, under another."
            )
    if settings.flip_average and table.synthetic:
        raise InputError(f"{table.place('eval', 'flip_average')}: synthetic vectors have no mirror image.")
    if settings.sets and table.synthetic:
        raise InputError(f"{table.place('eval', 'sets')}: synthetic vectors have no other sets to score.")
