"""Translates tensor names and layouts between PyTorch's libraries and ours, in both directions."""

import functools
import re
from collections.abc import Iterable, Mapping

import numpy as np

# Maps a library's name for a layer, or for a bare parameter, to our layer's name. A placeholder stands for an index:
# `{b}` counts from 0, and `{B}` is the same index counted from 1. The first entry that fits is used.
Names = Mapping[str, str]

# The prefixes that DistributedDataParallel, torch.compile, Lightning and transformers add.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|model|timm_model|resnet|vit|dinov2|convnext|mobilenet_v2)\.")
_IN_SEQUENTIAL = re.compile(r"^(fc|head|head\.fc|heads\.head|classifier)(\.\d)+$")  # as in Sequential(Dropout, Linear)
_NORM_KINDS = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
_THEIR_KINDS = {ours: theirs for theirs, ours in _NORM_KINDS.items()} | {"kernel": "weight", "bias": "bias"}
_BARE = ("_class_token", "_position_embedding", "_layer_scale")  # our layers that are bare parameters in PyTorch


def our_name(name: str, spellings: Iterable[Names]) -> str | None:
    name = _WRAPPERS.sub("", name).replace(".in_proj_", ".in_proj.")  # as torch's own attention names its layer
    layer, _, kind = name.rpartition(".")
    if kind not in _NORM_KINDS:  # a bare parameter, which our models store as a layer's kernel
        layer = name
        kind = "weight"
    pairs = [pair for names in spellings for pair in names.items()]
    if not (ours := _translated(layer, pairs) or _translated(_IN_SEQUENTIAL.sub(r"\1", layer), pairs)):
        return None
    kinds = _NORM_KINDS if re.search(r"_(bn|norm)\d?$", ours) else {"weight": "kernel"}
    return f"{ours}/{kinds.get(kind, kind)}"


def their_name(name: str, names: Names) -> str:
    layer, _, kind = name.partition("/")
    theirs = _translated(layer, [(ours, theirs) for theirs, ours in names.items()])
    assert theirs, name
    return theirs if layer.endswith(_BARE) else f"{theirs}.{_THEIR_KINDS[kind]}"


def in_keras_order(value: np.ndarray, name: str) -> np.ndarray:
    if value.ndim == 4:  # from (out, in, height, width)
        return value.transpose(2, 3, 0, 1) if "_depthwise" in name else value.transpose(2, 3, 1, 0)
    if name.endswith("_layer_scale/kernel"):  # a learned vector
        return value.reshape(1, -1)
    return value.T if value.ndim == 2 else value


def in_torch_order(value: np.ndarray, name: str) -> np.ndarray:
    if value.ndim == 4:
        return value.transpose(2, 3, 0, 1) if "_depthwise" in name else value.transpose(3, 2, 0, 1)
    if name.endswith("_layer_scale/kernel"):
        return value[0]
    return value.T if value.ndim == 2 else value


def _translated(layer: str, pairs: Iterable[tuple[str, str]]) -> str | None:
    for source, target in pairs:
        if match := _pattern(source).fullmatch(layer):
            from_zero = {letter.lower(): int(it) - letter.isupper() for letter, it in match.groupdict().items()}
            return target.format(**from_zero, **{letter.upper(): it + 1 for letter, it in from_zero.items()})
    return None


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\{(\w)\}", r"(?P<\1>[0-9]{1,4})", template.replace(".", r"\.")))
