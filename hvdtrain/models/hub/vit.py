"""Maps the tensor names of ViT, DeiT, DeiT III and DINOv2 in timm, torchvision and transformers to ours, and back."""

import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.family import Family, Found, Tensors, any_matches, shape_of
from hvdtrain.models.hub.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from hvdtrain.models.hub.vit_writing import describe_vit
from hvdtrain.models.vit import ViT
from hvdtrain.strategy.model_names import PRESETS

_TIMMS_HEADS = {"tiny": 3, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16}
_HEADS_OF_WIDTH = {192: 3, 384: 6, 512: 8, 768: 12, 1024: 16, 1280: 16}
_ROLES = ("query", "key", "value")
_TIMM = {
    "patch_embed.proj": "stem_conv",
    "cls_token": "stem_class_token",
    "pos_embed": "stem_position_embedding",
    "blocks.{b}.norm{N}": "block{B}_norm{N}",
    "blocks.{b}.attn.qkv": "block{B}_qkv",
    "blocks.{b}.attn.proj": "block{B}_projection",
    "blocks.{b}.mlp.fc{N}": "block{B}_mlp{N}",
    "blocks.{b}.ls1.gamma": "block{B}_attention_layer_scale",
    "blocks.{b}.ls2.gamma": "block{B}_mlp_layer_scale",
    "norm": "final_norm",
    "head": "head",
}
_TORCHVISION = {
    "conv_proj": "stem_conv",
    "class_token": "stem_class_token",
    "encoder.pos_embedding": "stem_position_embedding",
    "encoder.layers.encoder_layer_{b}.ln_{N}": "block{B}_norm{N}",
    "encoder.layers.encoder_layer_{b}.self_attention.in_proj": "block{B}_qkv",
    "encoder.layers.encoder_layer_{b}.self_attention.out_proj": "block{B}_projection",
    "encoder.layers.encoder_layer_{b}.mlp.0": "block{B}_mlp1",
    "encoder.layers.encoder_layer_{b}.mlp.3": "block{B}_mlp2",
    "encoder.layers.encoder_layer_{b}.mlp.linear_{N}": "block{B}_mlp{N}",
    "encoder.ln": "final_norm",
    "heads.head": "head",
}
_TRANSFORMERS = {
    "embeddings.patch_embeddings.projection": "stem_conv",
    "embeddings.cls_token": "stem_class_token",
    "embeddings.position_embeddings": "stem_position_embedding",
    **{"encoder.layer.{b}.attention.attention." + role: "block{B}_" + role for role in _ROLES},
    "encoder.layer.{b}.attention.output.dense": "block{B}_projection",
    "layernorm": "final_norm",
    "classifier": "head",
}
_TRANSFORMERS_VIT = _TRANSFORMERS | {
    "encoder.layer.{b}.layernorm_before": "block{B}_norm1",
    "encoder.layer.{b}.layernorm_after": "block{B}_norm2",
    "encoder.layer.{b}.intermediate.dense": "block{B}_mlp1",
    "encoder.layer.{b}.output.dense": "block{B}_mlp2",
    "pooler.dense": "pooler",
}
_DINOV2 = _TRANSFORMERS | {
    "embeddings.mask_token": "mask_class_token",
    "encoder.layer.{b}.norm{N}": "block{B}_norm{N}",
    "encoder.layer.{b}.mlp.fc{N}": "block{B}_mlp{N}",
    "encoder.layer.{b}.layer_scale1.lambda1": "block{B}_attention_layer_scale",
    "encoder.layer.{b}.layer_scale2.lambda1": "block{B}_mlp_layer_scale",
}
# transformers 5 saves the names above, but its modules have these.
_PROJECTIONS = {
    **{"encoder.layer.{b}.attention." + f"{role[0]}_proj": "block{B}_" + role for role in _ROLES},
    "encoder.layer.{b}.attention.o_proj": "block{B}_projection",
}
_IN_MEMORY = _PROJECTIONS | {
    theirs.replace("encoder.layer.", "layers."): ours
    for theirs, ours in (_TRANSFORMERS_VIT | _DINOV2 | _PROJECTIONS).items()
}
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
    if has_layer_scale or any_matches("encoder_layer_", names):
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
        parts = [query.replace("query", role) for role in _ROLES]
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
    ours=ViT,
    names={
        "timm": _TIMM,
        "transformers": _TRANSFORMERS_VIT,
        "dinov2": _DINOV2,
        "transformers 5": _IN_MEMORY,
        "torchvision": _TORCHVISION,
    },
    describe=describe_vit,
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
