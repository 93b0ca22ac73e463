"""ResNets in safetensors files, as timm, torchvision and Hugging Face's transformers name their tensors."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from hvdtrain.datasets.labels import imagenet_synsets, numbered_classes
from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra
from hvdtrain.locations import user_path
from hvdtrain.models.resnet import RESNETS
from hvdtrain.models.spec import ModelSpec, Normalisation
from hvdtrain.strategy.table import View

WEIGHTS_FILE = "model.safetensors"
_CONFIG_FILES = ("config.json", "preprocessor_config.json")
_TORCH_EPSILON = 1e-5
_TORCH_MEAN, _TORCH_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# timm counts stages and convolutions from 1 and blocks from 0; transformers counts everything from 0.
_LAYER_NAMES = {
    r"conv1|resnet\.embedder\.embedder\.convolution": "stem_conv",
    r"bn1|resnet\.embedder\.embedder\.normalization": "stem_bn",
    r"fc|classifier\.1": "head",
    r"layer(\d)\.(?P<b>\d+)\.conv(\d)": "stage{}_block{}_conv{}",
    r"layer(\d)\.(?P<b>\d+)\.bn(\d)": "stage{}_block{}_bn{}",
    r"layer(\d)\.(?P<b>\d+)\.downsample\.0": "stage{}_block{}_shortcut_conv",
    r"layer(\d)\.(?P<b>\d+)\.downsample\.1": "stage{}_block{}_shortcut_bn",
    r"resnet\.encoder\.stages\.(?P<s>\d)\.layers\.(?P<b>\d+)\.layer\.(?P<c>\d)\.convolution": "stage{}_block{}_conv{}",
    r"resnet\.encoder\.stages\.(?P<s>\d)\.layers\.(?P<b>\d+)\.layer\.(?P<c>\d)\.normalization": "stage{}_block{}_bn{}",
    r"resnet\.encoder\.stages\.(?P<s>\d)\.layers\.(?P<b>\d+)\.shortcut\.convolution": "stage{}_block{}_shortcut_conv",
    r"resnet\.encoder\.stages\.(?P<s>\d)\.layers\.(?P<b>\d+)\.shortcut\.normalization": "stage{}_block{}_shortcut_bn",
}
_BATCH_NORM_NAMES = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}


def read_resnet(source: str) -> tuple[ModelSpec, dict[str, np.ndarray], View]:
    """`source` is a file, a folder that holds model.safetensors, or a name on the Hugging Face Hub."""
    file = _locate(source)
    try:
        foreign = safetensors.numpy.load_file(file)
        config = {k: v for name in _CONFIG_FILES for k, v in _read_config(file.with_name(name)).items()}
    except (safetensors.SafetensorError, OSError, TypeError, ValueError) as error:
        raise InputError(f"pretrained {source}: is not a readable safetensors model: {error}.") from error
    if config.get("downsample_in_bottleneck") or config.get("downsample_in_first_stage"):
        raise InputError(f"pretrained {source}: has its strides elsewhere than ResNet v1.5.")
    tensors = dict(_convert(name, value, source) for name, value in foreign.items() if "num_batches" not in name)
    config |= config.get("pretrained_cfg", {})
    mean, std = (
        config.get("mean", config.get("image_mean", _TORCH_MEAN)),
        config.get("std", config.get("image_std", _TORCH_STD)),
    )
    classes = len(tensors.get("head/bias", ()))  # the file names none, so a head of 1,000 is taken for ImageNet's
    spec = ModelSpec(
        _architecture(tensors, source),
        imagenet_synsets() if classes == len(imagenet_synsets()) else tuple(numbered_classes(classes)),
        normalisation=Normalisation(tuple(255 * value for value in mean), tuple(255 * value for value in std)),
        bn_epsilon=_TORCH_EPSILON,
    )
    return spec, tensors, _view(config)


def _locate(source: str) -> Path:
    path = user_path(source)
    if path.exists():
        return path / WEIGHTS_FILE if path.is_dir() else path
    if path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise InputError(f"pretrained {source}: is neither a file, a folder, `keras` nor a Hugging Face OWNER/NAME.")
    require_extra("pretrained", "huggingface_hub", "Downloading pretrained weights")
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        weights = Path(huggingface_hub.hf_hub_download(source, WEIGHTS_FILE))
        for name in _CONFIG_FILES[: 1 if source.startswith("timm/") else 2]:
            with suppress(EntryNotFoundError):
                huggingface_hub.hf_hub_download(source, name)
    except Exception as error:  # its HTTP library's errors share no base class with its own
        raise InputError(f"pretrained {source}: cannot be downloaded: {str(error).splitlines()[0]}") from error
    return weights


def _read_config(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _convert(name: str, value: np.ndarray, source: str) -> tuple[str, np.ndarray]:
    layer, _, kind = name.rpartition(".")
    for pattern, template in _LAYER_NAMES.items():
        if match := re.fullmatch(pattern, layer):
            from_zero = set(match.re.groupindex.values())
            ours = template.format(*(int(text) + (group in from_zero) for group, text in enumerate(match.groups(), 1)))
            kinds = _BATCH_NORM_NAMES if "_bn" in ours else {"weight": "kernel"}
            axes = (2, 3, 1, 0) if value.ndim == 4 else None  # from OIHW, and from (out, in)
            return f"{ours}/{kinds.get(kind, kind)}", np.ascontiguousarray(value.transpose(axes), np.float32)
    raise InputError(f"pretrained {source}: its tensor {name} is not part of a plain ResNet.")


def _architecture(tensors: Mapping[str, np.ndarray], source: str) -> str:
    found = {name.split("_")[0] + name.split("_")[1] for name in tensors if name.startswith("stage")}
    blocks = tuple(sum(name.startswith(f"stage{stage}") for name in found) for stage in range(1, 5))
    bottleneck = any("_conv3/" in name for name in tensors)
    for name, resnet in RESNETS.items():
        if (resnet.blocks, resnet.bottleneck) == (blocks, bottleneck):
            return name
    raise InputError(f"pretrained {source}: has {blocks} blocks a stage, which is none of our ResNets.")


def _view(config: Mapping[str, Any]) -> View:
    side = config.get("size", config.get("input_size", [224])[-1])
    side = side.get("shortest_edge", 224) if isinstance(side, dict) else side
    is_bicubic = config.get("interpolation") == "bicubic" or config.get("resample") == 3  # Pillow's number for it
    return View(
        image_size=(side, side),
        crop="center",
        crop_fraction=config.get("crop_pct", 0.875),
        interpolation="bicubic" if is_bicubic else "bilinear",
    )
