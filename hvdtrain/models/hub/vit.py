"""Maps the tensor names of ViT, DeiT, DeiT III and DINOv2 in timm, torchvision and transformers to ours."""

import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.family import IN_SEQUENTIAL, Family, Found, Tensors, any_matches, shape_of
from hvdtrain.models.hub.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from hvdtrain.strategy.model_names import PRESETS

_TIMMS_HEADS = {"tiny": 3, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16}
_HEADS_OF_WIDTH = {192: 3, 384: 6, 512: 8, 768: 12, 1024: 16, 1280: 16}
_ROOT = r"(?:vit\.|dinov2\.)?"
_TIMMS_BLOCK = r"blocks\.(?P<b>\d+)\."
_TORCHVISIONS_BLOCK = r"encoder\.layers\.encoder_layer_(?P<b>\d+)\."
_BLOCK = _ROOT + r"(?:encoder\.layer|layers)\.(?P<b>\d+)\."  # transformers 5 uses `layers`
_TRANSFORMERS_HEADS = 12  # the default in transformers
_POSITIONS = "stem_position_embedding/kernel"
_TOKEN = "stem_class_token/kernel"


def _implied(names: Collection[str], tensors: Tensors) -> dict[str, Any]:
    """Returns the config keys that can be inferred from the tensors alone.

    DINOv2, DeiT III and torchvision's models have a known normalisation and number of heads. Other ViTs vary."""
    has_layer_scale = "block1_mlp_layer_scale/kernel" in tensors
    patch, _, _, width = shape_of(tensors, "stem_conv/kernel", 4)
    side = patch * math.isqrt(shape_of(tensors, _POSITIONS, 3)[1])
    keys: dict[str, Any] = {"input_size": (3, side, side)} if "head/kernel" in tensors else {}
    if any_matches(r"embeddings\.", names):
        keys["model_type"] = "dinov2" if has_layer_scale else "vit"
    if has_layer_scale or any_matches(_TORCHVISIONS_BLOCK, names):
        keys |= {"mean": IMAGENET_MEAN, "std": IMAGENET_STD, "num_heads": _HEADS_OF_WIDTH.get(width)}
    return keys


def _identify(tensors: Tensors, config: Config) -> Found:
    is_transformers = "block1_query/kernel" in tensors
    has_layer_scale = "block1_mlp_layer_scale/kernel" in tensors
    patch, _, _, width = shape_of(tensors, "stem_conv/kernel", 4)
    stored_positions = shape_of(tensors, _POSITIONS, 3)[1]
    tensors = _with_positions_on_a_grid(_with_joined_qkv(tensors), width)
    # DINOv2's published heads read the mean of the patch tokens as well as the class token.
    reads_patches_too = has_layer_scale and tensors.get("head/kernel", np.empty(0)).shape[:1] == (2 * width,)
    epsilon = 1e-12 if is_transformers and not has_layer_scale else 1e-6
    depth = sum(name.endswith("_norm1/gamma") for name in tensors)
    hidden = shape_of(tensors, "block1_mlp1/kernel", 2)[1]
    options = {
        "depth": depth,
        "width": width,
        "heads": _heads(config),
        "patch": patch,
        "mlp_ratio": hidden / width,
        "layer_scale": 1e-5 if has_layer_scale else None,
        "grid": len(tensors[_POSITIONS]),
        "antialias": not is_transformers,
        "pool": "token_and_mean" if reads_patches_too else "token",
        "epsilon": config.settings.get("layer_norm_eps", epsilon),
    }
    presets = (name for name in PRESETS if name.startswith("vit_"))
    name = min(presets, key=lambda it: (abs(PRESETS[it]["width"] - width), PRESETS[it]["patch"] != patch))
    stated_ratio = config.settings.get("mlp_ratio")
    is_rounded = isinstance(stated_ratio, float) and abs(stated_ratio * width - hidden) < 1
    shown = {
        **dict.fromkeys(("depth", "num_hidden_layers"), depth),
        **dict.fromkeys(("embed_dim", "hidden_size"), width),
        "patch_size": patch,
        "intermediate_size": hidden,
        "mlp_ratio": stated_ratio if is_rounded else hidden / width,
        "no_embed_class": stored_positions == len(tensors[_POSITIONS]) ** 2,
    }
    return Found(name, tensors, options, shown)


def _heads(config: Config) -> Any:
    """Returns the number of attention heads from the config. It is the one dimension that the tensors do not show."""
    default = _TRANSFORMERS_HEADS if "hidden_size" in config.settings else None
    named = _TIMMS_HEADS[config.architecture.split(".")[0].split("_")[1]] if config.architecture else default
    heads = config.settings.get("num_attention_heads", config.settings.get("num_heads", named))
    if heads is None:
        raise InputError(
            "the tensors of a ViT do not show how many heads it has. Put its config.json beside them, or one that "
            'holds {"num_heads": N}.'
        )
    return heads


def _with_joined_qkv(tensors: Tensors) -> Tensors:
    joined = dict(tensors)
    for query in (name for name in tensors if re.fullmatch(r"block\d+_query/\w+", name)):
        parts = [query.replace("query", role) for role in ("query", "key", "value")]
        if all(name in tensors and tensors[name].shape == tensors[query].shape for name in parts):
            joined[query.replace("query", "qkv")] = np.concatenate([joined.pop(name) for name in parts], axis=-1)
    return joined


def _with_positions_on_a_grid(tensors: Tensors, width: int) -> Tensors:
    """Reshapes the position embedding to a grid. If the class token has a position, it is added to the token."""
    stored = shape_of(tensors, _POSITIONS, 3)
    token_shape = shape_of(tensors, _TOKEN, 3)
    grid = math.isqrt(stored[1])
    if stored not in ((1, grid**2, width), (1, grid**2 + 1, width)) or token_shape != (1, 1, width):
        raise InputError(f"its position embedding of shape {stored} is not that of a square and one class token.")
    of_token, of_patches = np.split(tensors[_POSITIONS][0], [stored[1] - grid**2])
    token = tensors[_TOKEN][0] + of_token.sum(axis=0)
    return tensors | {_TOKEN: token, _POSITIONS: of_patches.reshape(grid, grid, width)}


VIT = Family(
    "ViT",
    model_types=("vit", "dinov2"),
    architectures=rf"(vit|deit3?)_({'|'.join(_TIMMS_HEADS)})_patch\d+_(\d+|dinov2)",
    layers={
        rf"patch_embed\.proj|conv_proj|{_ROOT}embeddings\.patch_embeddings\.projection": "stem_conv",
        rf"cls_token|class_token|{_ROOT}embeddings\.cls_token": "stem_class_token",
        rf"pos_embed|encoder\.pos_embedding|{_ROOT}embeddings\.position_embeddings": "stem_position_embedding",
        rf"norm|encoder\.ln|{_ROOT}layernorm": "final_norm",
        rf"(?:head|heads\.head|classifier){IN_SEQUENTIAL}": "head",
        _TIMMS_BLOCK + r"norm(\d)": "block{}_norm{}",
        _TIMMS_BLOCK + r"attn\.qkv": "block{}_qkv",
        _TIMMS_BLOCK + r"attn\.proj": "block{}_projection",
        _TIMMS_BLOCK + r"mlp\.fc(\d)": "block{}_mlp{}",
        _TIMMS_BLOCK + r"ls1\.gamma": "block{}_attention_layer_scale",
        _TIMMS_BLOCK + r"ls2\.gamma": "block{}_mlp_layer_scale",
        _TORCHVISIONS_BLOCK + r"ln_(\d)": "block{}_norm{}",
        _TORCHVISIONS_BLOCK + r"self_attention\.in_proj": "block{}_qkv",
        _TORCHVISIONS_BLOCK + r"self_attention\.out_proj": "block{}_projection",
        _TORCHVISIONS_BLOCK + r"mlp\.(?:0|linear_1)": "block{}_mlp1",
        _TORCHVISIONS_BLOCK + r"mlp\.(?:3|linear_2)": "block{}_mlp2",
        _BLOCK + r"(?:layernorm_before|norm1)": "block{}_norm1",
        _BLOCK + r"(?:layernorm_after|norm2)": "block{}_norm2",
        **{
            _BLOCK + rf"attention\.(?:attention\.{role}|{role[0]}_proj)": f"block{{}}_{role}"
            for role in ("query", "key", "value")
        },
        _BLOCK + r"attention\.(?:output\.dense|o_proj)": "block{}_projection",
        _BLOCK + r"(?:intermediate\.dense|mlp\.fc1)": "block{}_mlp1",
        _BLOCK + r"(?:output\.dense|mlp\.fc2)": "block{}_mlp2",
        _BLOCK + r"layer_scale1\.lambda1": "block{}_attention_layer_scale",
        _BLOCK + r"layer_scale2\.lambda1": "block{}_mlp_layer_scale",
    },
    identify=_identify,
    implied=_implied,
    supported={
        "hidden_act": ("gelu",),
        "act_layer": ("gelu",),
        "qkv_bias": (True,),
        "use_swiglu_ffn": (False,),
        "global_pool": ("token",),
    },
    shape_keys=(
        *("depth", "embed_dim", "no_embed_class", "patch_size", "mlp_ratio"),
        *("num_hidden_layers", "hidden_size", "intermediate_size"),
    ),
    followed=("num_heads", "num_attention_heads", "layer_norm_eps"),
    first_values=("init_values", "layerscale_value"),
    unused=r"mask_token$|pooler\.dense\.",
)
