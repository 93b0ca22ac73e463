"""Applies the flags that override a table, and determines the table's rank count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.flags import OneOf, assignments, at_least, flag_group, number, switch
from hvdtrain.strategy.assignments import with_assignments
from hvdtrain.strategy.loading import build_table, checked_table, load_table
from hvdtrain.strategy.model_names import FROM_WEIGHTS, PRESETS, canonical_name, names_its_model
from hvdtrain.strategy.syntax import Document
from hvdtrain.strategy.table import DEFAULT_TABLE, Table, View

_TABLE_KEY_OF_FLAG = {
    "seed": "seed",
    "model": "model",
    "pretrained": "pretrained",
    "precision": "precision",
    "xla": "xla",
    "compression": "compression",
    "scale": "scale",
    "mom": "momentum",
    "wdecay": "weight_decay",
    "loss_scale": "loss_scale",
}


_flag = flag_group("the table, and flags that override it")


@dataclass(frozen=True)
class Overrides:
    """The flags that override a table. Each field is the flag of the same name, and None keeps the table's value."""

    strategy: str = _flag(DEFAULT_TABLE, str, "NAME_OR_FILE", "the table (default: {default})")
    set: Sequence[str] = _flag((), assignments, "KEY=VALUE", "replace a key, as in phases.0.lr=0.1; may be repeated")
    lr: float | None = _flag(None, at_least(1e-30), "X", "scale all learning rates so that the highest is X")
    num_gpus: int | None = _flag(None, at_least(1), "N", "the rank count of a table that has no `ranks`")
    scale: str | None = _flag(
        None, OneOf("fixed", "linear"), None, "linear: keep the batch size per rank and scale the learning rates"
    )
    num_epochs: float | None = _flag(None, at_least(1e-6), "N", "train for N epochs, scaling all phases in proportion")
    batch_size: int | None = _flag(
        None, at_least(1), "N", "the batch size per rank in every phase; learning rates do not change"
    )
    seed: int | None = _flag(None, at_least(0), "N", "seeds the initial weights, sample order and augmentation")
    model: str | None = _flag(
        None, str, "NAME", "a built-in model, one of keras.applications, or package.module:function"
    )
    pretrained: str | None = _flag(None, str, "SOURCE", "a Hugging Face name, a weights file, a run, `keras` or `none`")
    precision: str | None = _flag(None, OneOf("fp32", "fp16", "bf16"), None, "default: fp16 on a GPU, fp32 on a CPU")
    xla: bool | None = _flag(None, switch, None, "compile with XLA (default: on a GPU only)")
    compression: str | None = _flag(None, OneOf("none", "fp16"), None, "how to compress gradients for the allreduce")
    loss_scale: float | str | None = _flag(None, str, "N_OR_dynamic", "the loss scale for fp16")
    mom: float | None = _flag(None, number, "X", "momentum")
    wdecay: float | None = _flag(None, number, "X", "weight decay")
    table: Table | None = None  # not a flag: a table passed through the Python API, which replaces `strategy`


def table_of(options: Overrides) -> Table:
    return override(options.table or load_table(options.strategy), options)


def override(table: Table, flags: Overrides) -> Table:
    if flags.set:
        table = with_assignments(table, flags.set)
    if flags.lr is not None:
        table = _with_highest_rate(table, flags.lr)
    if flags.mom is not None and (reason := table.unused_keys().get("momentum")):
        raise InputError(f"--mom does not apply: {reason}.")
    if flags.model and _is_of_another_family(flags.model, table):
        table = _changed(table, "--model", {"model_options": {}})
    for flag, key in _TABLE_KEY_OF_FLAG.items():
        if (value := getattr(flags, flag)) is not None:
            if origin := table._document.origins.get((key,)):
                raise InputError(f"--{flag} and {origin} both give {key}. Leave one out.")
            table = _changed(table, f"--{flag}", {key: None if (flag, value) == ("pretrained", "none") else value})
    if names_its_model(flags.pretrained) and flags.model is None and not _insists_on_its_model(table):
        table = _changed(table, "--pretrained", {"model": FROM_WEIGHTS})
    phases = table.to_json()["phases"]
    for phase in phases:
        if flags.mom is not None:
            phase["momentum"] = None
        if flags.wdecay is not None:
            phase["weight_decay"] = None
        if flags.batch_size is not None:
            phase["batch_size"] = flags.batch_size
        if flags.num_epochs is not None:
            length = table.phases[-1].epoch[1] or 1
            for key in ("epoch", "lr_span"):
                phase[key] = phase[key] and [epoch * flags.num_epochs / length for epoch in phase[key]]
    return _changed(table, "--num_epochs or --batch_size", {"phases": phases})


def _insists_on_its_model(table: Table) -> bool:
    return ":" in table.model or bool(table.model_options) or ("model",) in table._document.origins


def _with_highest_rate(table: Table, rate: float) -> Table:
    if not (highest := max(max(phase.lr) for phase in table.phases)):
        raise InputError("--lr cannot scale this table, whose rates are all zero. Use --set every_phase.lr=X.")
    phases = [phase | {"lr": [it / highest * rate for it in phase["lr"]]} for phase in table.to_json()["phases"]]
    checked_table(Document("--lr", table.to_json() | {"phases": phases}))
    return _changed(table, "--lr", {"phases": phases})


def settle_ranks(table: Table, running: int, num_gpus: int | None = None, first_start: int | None = None) -> Table:
    """Returns the table with a definite `ranks`, which fixes the global batch size.

    For a resumed run, `first_start` is the rank count that was chosen when the run began."""
    if table.ranks is not None and num_gpus not in (None, running) and first_start is None:
        raise InputError(
            f"--num_gpus {num_gpus}, but {running} rank(s) are running. Start {num_gpus} ranks, or leave the flag "
            "out: the table's global batch is kept on any number of ranks."
        )
    if table.scale == "linear":
        ranks = first_start or running
        factor = ranks / (table.ranks or num_gpus or ranks)
    else:
        ranks = table.ranks or num_gpus or first_start or running
        factor = 1.0
    phases = [phase | {"lr": [rate * factor for rate in phase["lr"]]} for phase in table.to_json()["phases"]]
    return _changed(table, "the rank count", {"ranks": ranks, "scale": "fixed", "phases": phases})


def _is_of_another_family(model: str, table: Table) -> bool:
    """Whether the `model_options` in the table's file are those of a built-in family that `model` is not of."""
    is_from_file = not any(path[0] == "model_options" for path in table._document.origins)
    if not (table.model in PRESETS and table.model_options and is_from_file):
        return False
    return canonical_name(model).partition("_")[0] != table.model.partition("_")[0]


def with_model_of_weights(table: Table, model: str, view: View) -> Table:
    """Returns the table with the pretrained weights' model and evaluation settings.

    The weights' evaluation crop is adopted only where it is compatible with the training crops."""
    brought: dict[str, Any] = {"interpolation": view.interpolation}
    if view.crop != "squash" and not table.phases[-1].squashes:
        brought |= {"crop": view.crop, "crop_fraction": max(view.crop_fraction, table.eval.crop_fraction)}
    return _changed(table, "pretrained", {"model": model, "eval": _evaluation_with_defaults(table, brought)})


def as_the_run_began(table: Table, stored: Table) -> Table:
    """Returns the table with the defaults that the resumed run began with.

    The run keeps its evaluation crop as long as its training crop is unchanged."""
    former: dict[str, Any] = {} if table.states("bn_statistics") else {"bn_statistics": stored.bn_statistics}
    if table.phases[-1].matching_crop() == stored.phases[-1].matching_crop():
        former["eval"] = _evaluation_with_defaults(table, stored.eval.model_dump(include={"crop", "crop_fraction"}))
    return _changed(table, "the run's start", former)


def _evaluation_with_defaults(table: Table, defaults: dict[str, Any]) -> dict[str, Any]:
    return table.to_json()["eval"] | {key: value for key, value in defaults.items() if not table.states("eval", key)}


def _changed(table: Table, cause: str, changes: dict[str, Any]) -> Table:
    changed = build_table(Document(cause, table.to_json() | changes))
    changed._document = table._document
    return changed
