"""The strategy table's schema. The defaults are those of `imagenet-104min`, except for its crop."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.strategy import values as v
from hvdtrain.strategy.model_names import DEFAULT_MODEL
from hvdtrain.strategy.optimizers import OPTIMIZERS
from hvdtrain.strategy.schedules import SCHEDULES
from hvdtrain.strategy.syntax import Document, KeyPath
from hvdtrain.strategy.user_code import short_name

DEFAULT_TABLE = "imagenet-104min"
FORMAT_VERSION = 1
DISTILL_FEATURES = "distill_features"
UNLABELLED = "unlabelled"  # the split that has no labels
MAX_EPOCHS = 100_000
_MAX_NAMED_SETS = 32
_USUAL_CROP_FRACTION = 0.8
_LOSSES = ("softmax", "bce", "bce_sum", "focal")
SCORES = ("top1", "top5", "balanced_top1", "loss", "map")  # the built-in scores that `eval.metric` may name

Precision = Literal["fp32", "fp16", "bf16"]
_Epoch = Annotated[v.Number, Field(ge=0, le=MAX_EPOCHS)]
_Crop = v.Word[Literal["squash", "center", "snapped", "rect"]]
_Interpolation = v.Word[Literal["bilinear", "bicubic"]]
_Alpha = Annotated[v.Number, Field(ge=0, le=4)]
_TIMMS_KEYS = {"m": "magnitude", "n": "layers", "mstd": "magnitude_std", "p": "probability", "inc": "increasing"}


def _usual_folder(phase: dict[str, Any]) -> str:
    # Some versions of pydantic call this even when image_size is missing.
    return "160" if min(phase.get("image_size", [0])) <= 160 else "320"


def _one_of(word: str, choices: list[str]) -> str:
    if word not in choices:
        raise ValueError(f"should be one of {', '.join(choices)}.{did_you_mean(word, choices)}")
    return word


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, protected_namespaces=())


class RandAugment(Section):
    layers: Annotated[v.Count, Field(le=8)] = 2
    magnitude: Annotated[v.Number, Field(ge=0, le=30)] = 9
    magnitude_std: Annotated[v.Number, Field(ge=0, le=30)] = 0
    increasing: bool = False
    probability: v.Probability = Field(default_factory=lambda keys: 0.5 if keys.get("increasing") else 1.0)

    @property
    def highest_magnitude(self) -> int:
        return 10 if self.increasing else 30

    @model_validator(mode="before")
    @classmethod
    def _from_timms_text(cls, value: Any) -> Any:
        if not (isinstance(value, str) and (text := value.strip().lower()).startswith("rand-")):
            return value
        parts = [re.fullmatch(rf"({'|'.join(_TIMMS_KEYS)})([\d.]+)", part) for part in text.split("-")[1:]]
        keys = {_TIMMS_KEYS[part[1]]: part[2] for part in parts if part}
        if len(keys) < len(parts) or keys.get("increasing") != "1":
            raise ValueError("timm's form needs inc1, and takes m, n, mstd and p once each: rand-m9-mstd0.5-inc1")
        return {"magnitude": 10} | keys

    @model_validator(mode="after")
    def _magnitude_is_on_its_scale(self) -> "RandAugment":
        if self.magnitude > self.highest_magnitude:
            raise ValueError("the increasing set has timm's magnitudes, which end at 10")
        return self


class Phase(Section):
    epoch: v.Range[_Epoch]
    lr: v.Ramp[v.NonNegative]
    lr_method: v.Word[str] = "linear"
    lr_power: v.Positive = 2
    lr_span: v.OrNothing[v.Range[_Epoch]] = None
    lr_every: v.Word[Literal["step", "epoch"]] = "step"
    momentum: v.Ramp[v.BelowOne] | None = None
    weight_decay: v.NonNegative | None = None
    batch_size: v.Count
    image_size: v.ImageSize
    data_dir: v.Folder = Field(default_factory=_usual_folder)
    prefix: v.Name = "train"
    sampling: v.Word[Literal["uniform", "balanced"]] = "uniform"
    repeats: Annotated[v.Count, Field(le=64)] = 1
    freeze_backbone: bool = False
    drop_path: v.BelowOne = 0
    dropout: v.BelowOne = 0
    patch_dropout: v.BelowOne = 0
    crop_area: v.AreaRange = (0.08, 1.0)
    crop_aspect: v.Range[v.Positive] = (3 / 4, 4 / 3)
    crop_canvas: v.Word[Literal["image", "square"]] = "image"
    flip: v.Word[bool | Literal["alternating"]] = True
    flip_vertical: bool = False
    augment: v.OrNothing[v.Code] = None
    shear: Annotated[v.Number, Field(ge=0, le=60)] = 0
    zoom: v.BelowOne = 0
    three_augment: bool = False
    color_jitter: v.BelowOne = 0
    randaugment: v.OrNothing[RandAugment] = None
    random_erasing: v.Probability = 0
    mixup: _Alpha = 0
    cutmix: _Alpha = 0

    @property
    def has_effects(self) -> bool:
        """Whether any augmentation applies after the crop and before mixup or CutMix."""
        effects = self.shear, self.zoom, self.three_augment, self.color_jitter, self.randaugment, self.random_erasing
        return any((*effects, self.augment))

    @property
    def augments(self) -> bool:
        """Whether an image can look different from one epoch to the next."""
        return any((self.crop_area[0] < 1, self.flip, self.flip_vertical, self.has_effects, self.mixup, self.cutmix))

    @property
    def squashes(self) -> bool:
        """Whether images are stretched to `image_size`. If not, their crops already have about that aspect ratio."""
        return self.crop_area[0] == 1 or self.crop_canvas == "square"

    def matching_crop(self) -> dict[str, Any]:
        """Returns the `eval` crop settings that show objects in the same shape and at about the size as in this
        phase."""
        smallest, largest = self.crop_area
        average_side = math.sqrt((smallest + largest) / 2)
        fraction = min(max(average_side, _USUAL_CROP_FRACTION), math.sqrt(largest))
        return {"crop": "squash" if self.squashes else "center", "crop_fraction": float(f"{fraction:.3g}")}

    @field_validator("lr_method")
    @classmethod
    def _is_known(cls, method: str) -> str:
        return _one_of(method, list(SCHEDULES))

    @model_validator(mode="after")
    def _rate_suits_method(self) -> "Phase":
        if self.lr_method == "exp" and 0 in self.lr:
            raise ValueError("an exp rate cannot start or end at zero. Use a small positive rate, or linear")
        if self.lr_method == "constant" and self.lr[0] != self.lr[1]:
            raise ValueError("a constant rate takes one lr, and this phase has two")
        if self.lr_span and not self.lr_span[0] <= self.epoch[0] <= self.epoch[1] <= self.lr_span[1]:
            raise ValueError("lr_span should include all of the phase's epochs")
        return self

    def rate(self, progress: float) -> float:
        """Returns the learning rate at `progress`, which goes from 0 to 1 within the phase.

        With `lr_span`, the phase covers only a part of the learning rate curve."""
        if self.lr_span:
            (start, end) = self.epoch
            (first, last) = self.lr_span
            progress = min((start + (end - start) * progress - first) / (last - first), 1)
        return SCHEDULES[self.lr_method](*self.lr, progress, self.lr_power)

    def first_and_last_rate(self) -> tuple[float, float]:
        return (self.rate(0), self.rate(1)) if self.lr_span else self.lr


class View(Section):
    """How an image is shown to the model for evaluation and prediction."""

    image_size: v.ImageSize
    crop: _Crop = "squash"
    crop_fraction: v.Share = _USUAL_CROP_FRACTION
    interpolation: _Interpolation = "bilinear"
    flip_average: bool = False  # whether the logits are the mean of the image's and its mirror image's


class Plateau(Section):
    patience: v.Count = 5  # a number of evaluations
    min_delta: v.NonNegative = 0
    after_epoch: _Epoch = 0


class NamedSet(Section):
    """An additional evaluation set. A key that it omits takes its value from `eval`."""

    data_dir: v.Folder | None = None
    prefix: v.Name | None = None
    image_size: v.ImageSize | None = None
    crop: _Crop | None = None
    crop_fraction: v.Share | None = None
    interpolation: _Interpolation | None = None


class Evaluation(View):
    batch_size: v.Count = 128
    data_dir: v.Folder
    prefix: v.Name = "validation"
    every_epochs: v.NonNegative = 1
    enabled: bool = True
    metrics: v.Listed[v.Code] = ()
    metric: v.Name | None = None
    plateau: v.OrNothing[Plateau] = None
    raw_weights: bool = True
    knn: v.OrNothing[Annotated[v.Count, Field(le=1000)]] = None
    sets: Annotated[dict[str, NamedSet], Field(max_length=_MAX_NAMED_SETS)] = {}

    @field_validator("metric")
    @classmethod
    def _is_a_score(cls, metric: str | None, info: ValidationInfo) -> str | None:
        own = [short_name(name) for name in info.data.get("metrics", ())]
        if metric is None or metric in own:
            return metric
        return _one_of(metric.lower(), [*SCORES, *own])

    @field_validator("knn", mode="before")
    @classmethod
    def _usual_neighbours(cls, value: Any) -> Any:
        return 20 if value is True else value

    @field_validator("plateau", mode="before")
    @classmethod
    def _patience_alone(cls, value: Any) -> Any:
        return (
            {} if value is True else value if isinstance(value, dict) or v.means_nothing(value) else {"patience": value}
        )

    @field_validator("sets", mode="before")
    @classmethod
    def _names_are_plain(cls, sets: Any) -> Any:
        """Checks the names of the sets, which become part of the metric names in experiment trackers."""
        if not isinstance(sets, dict):
            return {} if v.means_nothing(sets) else sets
        if odd := [name for name in sets if not re.fullmatch(r"\w[\w-]{0,63}", name)]:
            raise ValueError(f"the name {odd[0][:80]!r} should be up to 64 letters, digits, `_` and `-`")
        return sets

    def named_sets(self) -> dict[str, "Evaluation"]:
        """Returns the complete settings of each named set, with omitted keys taken from `eval`."""
        sets = self.sets if self.enabled else {}
        return {name: self.model_copy(update=keys.model_dump(exclude_none=True)) for name, keys in sets.items()}

    def view(self) -> View:
        return View(**self.model_dump(include=set(View.model_fields)))


class Synthetic(Section):
    """Synthetic vectors in two classes, used in place of images."""

    features: v.Side = 100
    train: v.Count = 100_000
    validation: v.Count = 10_000


class Table(Section):
    format: Annotated[v.Count, Field(le=FORMAT_VERSION)] = FORMAT_VERSION
    ranks: Annotated[v.Count, Field(le=2**16)] | None = None
    scale: v.Word[Literal["fixed", "linear"]] = "fixed"
    seed: v.Whole = 0

    model: v.Name = DEFAULT_MODEL
    model_options: dict[str, Any] = {}
    pretrained: v.OrNothing[v.Name] = None
    embedding: v.OrNothing[v.Count] = None
    blur_pool: bool = False
    drop_path_rule: v.Word[Literal["linear", "uniform"]] = "linear"
    bn_momentum: v.BelowOne | None = None
    bn_statistics: v.Word[Literal["measured", "moving"]] = "measured"
    sync_batch_norm: bool = False
    mean: v.PerChannel[v.Number] | Literal["data"] | None = None
    std: v.PerChannel[v.Positive] | None = None

    optimizer: v.Word[str] = "nesterov"
    momentum: v.BelowOne = 0.9
    weight_decay: v.NonNegative = 2e-4
    decayed: v.Word[Literal["all_but_norms", "kernels", "all"]] = "all_but_norms"
    layer_decay: v.Share = 1
    adam_betas: v.Pair[v.BelowOne] = (0.9, 0.999)
    adam_epsilon: v.Positive = 1e-8
    lars_trust: v.Positive = 0.001
    clip_norm: v.OrNothing[v.Positive] = None
    ema: v.OrNothing[v.BelowOne] = None

    task: v.OrNothing[v.Name] = None
    task_options: dict[str, Any] = {}
    loss: v.Name = "softmax"
    focal_gamma: Annotated[v.Number, Field(ge=0, le=20)] = 2
    label_smoothing: v.BelowOne = 0
    target_threshold: v.OrNothing[v.BelowOne] = None
    class_weights: v.OrNothing[Literal["balanced"] | dict[str, v.NonNegative]] = None
    teacher: v.OrNothing[v.Name] = None
    teacher_weight: v.Share = 0.5
    teacher_temperature: v.Positive = 1
    teacher_crops: Annotated[v.Count, Field(le=MAX_EPOCHS)] = 4
    teacher_size: v.OrNothing[v.ImageSize] = None

    precision: v.Word[Precision] | None = None
    loss_scale: v.Word[Annotated[v.Positive, Field(le=1e38)] | Literal["dynamic"]] = 256
    xla: bool | None = None
    compression: v.Word[Literal["none", "fp16"]] = "none"

    synthetic: v.OrNothing[Synthetic] = None
    phases: Annotated[tuple[Phase, ...], Field(min_length=1, fail_fast=True)]
    eval: Evaluation

    _document: Document = PrivateAttr(default_factory=lambda: Document("the table"))

    @field_validator("loss")
    @classmethod
    def _is_a_loss(cls, name: str) -> str:
        return name if ":" in name else _one_of(name.lower(), [*_LOSSES, "module:function"])

    @field_validator("task")
    @classmethod
    def _is_a_task(cls, name: str | None) -> str | None:
        if name is None or all(name.partition(":")):
            return name
        return _one_of(name.lower().replace("-", "_"), [DISTILL_FEATURES, "module:Class"])

    @field_validator("optimizer")
    @classmethod
    def _is_an_optimizer(cls, name: str) -> str:
        if name.startswith("sgd"):
            raise ValueError(
                "SGD has two names here: `momentum`, or `nesterov` for Nesterov's momentum. "
                "For plain SGD, also write `momentum: 0`"
            )
        return _one_of(name, list(OPTIMIZERS))

    @property
    def distills_features(self) -> bool:
        return self.task == DISTILL_FEATURES

    @property
    def source_name(self) -> str:
        return self._document.name

    @property
    def source_values(self) -> dict[str, Any]:
        """The keys that the table's file gives, without defaults."""
        return self._document.value

    def precision_on(self, is_gpu: bool) -> Precision:
        return self.precision or ("fp16" if is_gpu else "fp32")

    def uses_xla(self, is_gpu: bool) -> bool:
        """Returns whether the model is compiled with XLA, which cannot compile the collectives of `sync_batch_norm`."""
        return (is_gpu if self.xla is None else self.xla) and not self.sync_batch_norm

    def user_code(self) -> dict[tuple[str, str], KeyPath]:
        """Returns the role and name of each piece of user code in the table, with the key that first names it."""
        named: list[tuple[str, str | None, KeyPath]] = [
            (key, getattr(self, key), (key,)) for key in ("model", "task", "loss")
        ]
        named += [("augment", phase.augment, ("phases", index, "augment")) for index, phase in enumerate(self.phases)]
        named += [("metric", name, ("eval", "metrics")) for name in self.eval.metrics]
        return {(role, name): path for role, name, path in reversed(named) if name and ":" in name}

    def unused_keys(self) -> dict[str, str]:
        """Returns the keys that this table's optimizer, loss or task would ignore, each with the reason."""
        of_optimizers = {key for traits in OPTIMIZERS.values() for key in traits.keys}
        own = OPTIMIZERS[self.optimizer].keys
        unused = dict.fromkeys(of_optimizers - {*own}, f"{self.optimizer} takes only {' and '.join(own)}")
        if not self.teacher:
            unused |= dict.fromkeys(("teacher_weight", "teacher_temperature"), "the table has no teacher")
        if self.loss != "focal":
            unused["focal_gamma"] = "the loss is not focal"
        if ":" in self.loss:
            unused["target_threshold"] = "the loss is your own"
        if not self.distills_features:
            unused |= dict.fromkeys(("teacher_crops", "teacher_size"), f"the task is not {DISTILL_FEATURES}")
        if not self.task:
            return unused | {"task_options": "the table has no task"}
        replaced = ["loss", "label_smoothing", "target_threshold", "class_weights"]
        replaced += ["task_options", "teacher_weight", "teacher_temperature"] if self.distills_features else ["teacher"]
        return unused | dict.fromkeys(replaced, "the task replaces the whole objective")

    @contextmanager
    def blaming(self, *path: str | int) -> Iterator[None]:
        """Prefixes the message of any InputError raised inside the block with the key's file and line."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.place(*path)}: {error}") from error

    def states(self, *path: str) -> bool:
        """Whether the user gave this key, in the file or with --set."""
        value = self._document.value
        for key in path:
            if not isinstance(value, dict) or key not in value:
                return False
            value = value[key]
        return True

    def place(self, *path: str | int) -> str:
        """Returns `FILE:LINE` of a key, for messages."""
        return self._document.place(*path)

    def sources(self) -> dict[tuple[str, str], str]:
        """Returns each (folder, prefix) that the table reads, with the place that first names it.

        Named evaluation sets are not included."""
        found: dict[tuple[str, str], str] = {}
        for index, phase in enumerate(self.phases):
            found.setdefault((phase.data_dir, phase.prefix), self.place("phases", index, "data_dir"))
        if self.eval.enabled:
            found.setdefault((self.eval.data_dir, self.eval.prefix), self.place("eval", "data_dir"))
            if self.eval.knn:
                found.setdefault((self.eval.data_dir, "train"), self.place("eval", "knn"))
        return found

    def folders(self) -> list[str]:
        """Returns the data set's own folders that the table reads.

        Named sets that are stored elsewhere are left out."""
        sizes = [it.data_dir for it in self.eval.named_sets().values() if it.data_dir.isdecimal()]
        return list(dict.fromkeys([*(folder for folder, _ in self.sources()), *sizes]))

    def views(self) -> list[View]:
        return [it.view() for it in (self.eval, *self.eval.named_sets().values())]

    def image_sizes(self) -> list[tuple[int, int]]:
        return list(dict.fromkeys([*(it.image_size for it in self.phases), *(it.image_size for it in self.views())]))

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
