"""Describes how to read and write one model family's weights, and checks what is read."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.models.architecture import Architecture
from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.names import Names, in_keras_order, our_name
from hvdtrain.models.spec import ModelSpec

Tensors = dict[str, np.ndarray]
Library = Literal["timm", "transformers"]

TORCH_BN_EPSILON = 1e-5
# The classes of transformers that have no head, or whose head reads the same features as ours.
_STOCK_CLASSES = (
    r"(TF|Flax)?(ViT|Dinov2|ResNet|ConvNext|MobileNetV2|TimmWrapper)(Model|Backbone|ForImageClassification)"
)
_SUPPORTED_BY_ALL = {"num_channels": (3,), "in_chans": (3,), "pruned_heads": ({},)}


class Found(NamedTuple):
    """A model identified from its tensors: the arguments for its `ModelSpec`, and the tensors in our layout."""

    name: str
    tensors: Tensors
    options: dict[str, Any]
    shown: dict[str, Any]  # for each of the family's `shape_keys`, the value that the tensors show
    bn_epsilon: float | None = None


class Described(NamedTuple):
    """One of our models in a library's terms."""

    name: str  # timm's architecture, or the start of the name of transformers' class
    config: dict[str, Any]
    tensors: Tensors  # under our names, but divided and shaped as in the library
    spelling: str | None = None  # the family's `names` to write, if not the library's


@dataclass(frozen=True)
class Family:
    title: str
    model_types: tuple[str, ...]  # transformers' names for it
    architectures: str  # a pattern for timm's `architecture`
    ours: type[Architecture]
    names: Mapping[str, Names]  # by library, or by another spelling that is only read
    identify: Callable[[Tensors, Config], Found]
    # Takes our architecture, spec, tensors and image size. Raises InputError if the library has no such model.
    describe: Callable[[Any, ModelSpec, Tensors, tuple[int, int], Library], Described]
    implied: Callable[[Collection[str], Tensors], dict[str, Any]]  # infers config keys from the tensors' names
    # Every accepted config key is either shared by all families or listed in one of the next four fields.
    supported: Mapping[str, tuple[Any, ...]]  # keys that may change the computation, with the values that we support
    shape_keys: tuple[str, ...] = ()  # keys that must agree with the tensors' shapes
    followed: tuple[str, ...] = ()  # keys that `identify` reads
    first_values: tuple[str, ...] = ()  # keys that give tensors' initial values, which training has overwritten
    unused: str = "(?!)"  # a pattern for tensors that no classifier reads

    def check(self, config: Config, has_processor: bool) -> None:
        """Raises InputError if the config has an unknown key or an unsupported value.

        A variant may have exactly the same tensors as the plain model, so only its config shows the difference."""
        supported = {**_SUPPORTED_BY_ALL, **self.supported}
        odd = [key for key, values in supported.items() if config.settings.get(key, values[0]) not in values]
        if not all(re.fullmatch(_STOCK_CLASSES, name) for name in config.architectures):
            odd.append("architectures")
        if odd:
            raise InputError(
                f"{_has(config, odd[0])}, which hvdtrain's {self.title} cannot follow. Choose the weights of a plain "
                f"{self.title}."
            )
        known = (*supported, *self.shape_keys, *self.followed, *self.first_values)
        if unknown := [key for key in config.keys_left_to_the_family(has_processor) if key not in known]:
            raise InputError(
                f"{_has(config, unknown[0])}, which hvdtrain does not know for a {self.title}. If the model computes "
                "the same without that key, remove it."
            )

    def check_shapes(self, config: Config, found: Found) -> None:
        for key in self.shape_keys:
            if key in config.settings and config.settings[key] not in (found.shown[key], [found.shown[key]] * 2):
                raise InputError(
                    f"{_has(config, key)}, and its tensors show {found.shown[key]}. It is another model's."
                )

    def knows(self, name: str) -> bool:
        return our_name(name, self.names.values()) is not None

    def converted(self, theirs: Tensors) -> Tensors:
        tensors = {}
        for name, value in theirs.items():
            if re.search(rf"num_batches_tracked$|{self.unused}", name):
                continue
            if (ours := our_name(name, self.names.values())) is None:
                raise InputError(f"its tensor {name:.200} is not part of a plain {self.title}.")
            if ours in tensors and ours.startswith("head/") and re.search(r"\.\d\.\w+$", name):
                raise InputError(f"has a head of several layers, such as {name}, and hvdtrain's heads have one.")
            if ours in tensors:
                raise InputError(f"holds {name} under a second name too. Save one model only.")
            if value.dtype.kind in "biuc":
                raise InputError(
                    f"its tensor {name:.200} is of type {value.dtype}. Quantised weights mean nothing without their "
                    "scales: choose the float16, bfloat16 or float32 ones."
                )
            tensors[ours] = np.ascontiguousarray(in_keras_order(value, ours), np.float32)
            if not np.isfinite(tensors[ours]).all():
                raise InputError(f"its tensor {name:.200} holds NaN or infinity.")
        if "head/kernel" in tensors:
            if pooler := next((name for name in theirs if "pooler." in name), None):
                raise InputError(f"has both a head and {pooler:.200}, and does not say whether the head reads that.")
            tensors.setdefault("head/bias", np.zeros(tensors["head/kernel"].shape[-1:], np.float32))
        return tensors


def _has(config: Config, key: str) -> str:
    return f"its config.json has {key:.80} {config.settings[key]!r:.80}"


def any_matches(pattern: str, names: Collection[str]) -> bool:
    return any(re.search(pattern, name) for name in names)


def shape_of(tensors: Tensors, name: str, axes: int) -> tuple[int, ...]:
    if name not in tensors:
        raise InputError(f"does not fit the model: {name} is missing.")
    if tensors[name].ndim != axes or not tensors[name].size:
        raise InputError(f"does not fit the model: {name} has shape {tensors[name].shape}.")
    return tensors[name].shape


def blocks_by_stage(tensors: Tensors) -> list[int]:
    blocks = {match.groups() for name in tensors if (match := re.match(r"stage(\d+)_block(\d+)", name))}
    stages = sorted({stage for stage, _ in blocks}, key=int)
    return [sum(stage == it for it, _ in blocks) for stage in stages]
