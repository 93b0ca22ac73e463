"""The options of `tune` and `finetune`. Each field is the flag of the same name."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from hvdtrain.datasets.prepare.settings import SourceOptions
from hvdtrain.errors import InputError
from hvdtrain.flags import OneOf, assignments, at_least, flag_group, path, seconds, share, switch, whole_numbers
from hvdtrain.runs.options import JobOptions, TrainOptions
from hvdtrain.strategy.assignments import assigned_values
from hvdtrain.strategy.model_names import canonical_name
from hvdtrain.strategy.overrides import Overrides
from hvdtrain.strategy.table import Phase, Table

_MAX_SIZES = 32
_KEY_FLAGS = ("seed", "model", "pretrained", "precision", "xla", "compression", "loss_scale")
# The keys that the tuner chooses from its measurements, and that the user therefore cannot set.
_CHOSEN_KEYS = ("phases", "ranks", "scale", "synthetic")
_CHOSEN_PHASE_KEYS = ("epoch", "lr", "lr_method", "image_size", "batch_size", "data_dir", "prefix", "freeze_backbone")

_main = flag_group(None)
_choices = flag_group("choices that you make yourself")
_source = flag_group("reading the source")


@dataclass(frozen=True)
class TuningOptions(JobOptions):
    budget: float | None = _main(
        None, seconds, "TIME", "how long the tuned run may take on these ranks: 600, 20m, 2h or 1:30:00"
    )
    sizes: Sequence[int] = _choices((), whole_numbers, "SIDES", "the image sizes to choose from, as in 128,224")
    model: str | None = _choices(
        None, str, "NAME", "default: the model of --pretrained, or a network that suits the data and the budget"
    )
    pretrained: str | None = _choices(None, str, "SOURCE", "a Hugging Face name, a weights file or a run")
    batch_size: int | None = _choices(None, at_least(1), "N", "the batch size per rank")
    lr: float | None = _choices(None, at_least(1e-30), "X", "the peak learning rate; skips the search for one")
    set: Sequence[str] = _choices(
        (), assignments, "KEY=VALUE", "set a table key, as in every_phase.flip=false; repeatable"
    )
    precision: str | None = _choices(
        None, OneOf("fp32", "fp16", "bf16"), None, "default: fp16 on a GPU, bf16 on a CPU that has it, otherwise fp32"
    )
    # These inherited fields are not flags here, because there is no table yet for them to override.
    strategy: str = ""
    num_gpus: None = None
    scale: None = None
    num_epochs: None = None
    mom: None = None
    wdecay: None = None
    warm: bool = False

    def given_keys(self) -> dict[str, Any]:
        """Returns the table keys that the user has set, with their values."""
        keys = assigned_values(self.set)
        for name in _KEY_FLAGS:
            if (value := getattr(self, name)) is not None:
                if name in keys:
                    raise InputError(f"--{name} and --set both give {name}. Leave one out.")
                keys[name] = value
        for section in ("every_phase", "eval"):
            if not isinstance(keys.get(section, {}), dict):
                raise InputError(f"--set {section}: name one of its keys at a time, as in --set eval.enabled=false.")
        chosen = [key for key in _CHOSEN_KEYS if key in keys]
        chosen += [f"every_phase.{key}" for key in _CHOSEN_PHASE_KEYS if key in keys.get("every_phase", {})]
        if chosen:
            raise InputError(
                f"--set {chosen[0]}: is chosen from the measurements. Give --sizes, --batch_size or --lr, "
                "or edit the table afterwards."
            )
        if misplaced := [key for key in keys if key in Phase.model_fields and key not in Table.model_fields]:
            raise InputError(f"--set {misplaced[0]}: is a key of the phases. Write every_phase.{misplaced[0]}.")
        if "model" in keys:
            keys["model"] = canonical_name(str(keys["model"]))
        if len(self.sizes) > _MAX_SIZES or not all(1 <= size <= 8192 for size in self.sizes):
            raise InputError(f"--sizes takes up to {_MAX_SIZES} sides from 1 to 8,192, as in --sizes 128,224.")
        return keys

    def request(self) -> dict[str, Any]:
        """Returns the values of all flags that affect the tuned table."""
        given = {name: getattr(self, name) for name in ("budget", "batch_size", "lr")}
        return given | {"sizes": sorted({*self.sizes}), **self.given_keys()}


@dataclass(frozen=True)
class TuneOptions(TuningOptions):
    out: Path | None = _main(None, path, "TABLE", "the file to write")
    overwrite: bool = _main(False, switch, None, "measure again, and replace TABLE if it exists")


@dataclass(frozen=True)
class FinetuneOptions(SourceOptions, TuningOptions, TrainOptions):
    budget: float = _main(300, seconds, "TIME", "the time to finish in, after preparing the images (default: 5m)")
    log_dir: Path | None = _main(None, path, "L", "the run folder, which also gets the table and the report")
    data_dir: Path | None = _main(None, path, "D", "the folder for the prepared images (default: L/data)")  # type: ignore[assignment]
    pretrained: str | None = _choices(
        None,
        str,
        "SOURCE",
        "a Hugging Face name, a weights file or a run (default: DINOv2, or ResNet-18 if time is short)",
    )
    model: str | None = _choices(None, str, "NAME", "only for weights that do not say which model they are for")
    val_fraction: float = _source(
        0, share, "SHARE", "hold out this share for validation if the data has no validation split (default: up to 0.2)"
    )
    max_skipped: float = _source(0.01, share, "SHARE", "fail if more of a split is unreadable (default: {default})")
    display_every: int | None = _main(
        None, at_least(0), "STEPS", "print every nth step (default: a 40th of the run, up to 100)"
    )
    model_dir: None = None
    clear_once: None = None

    def for_training(self, **changes: Any) -> TrainOptions:
        """Returns the options for training. Flags that affect the table are dropped, since the table includes them."""
        shaping = {field.name for field in fields(Overrides)} | {"warm"}
        kept = {field.name: getattr(self, field.name) for field in fields(TrainOptions) if field.name not in shaping}
        return TrainOptions(**kept | changes)
