"""Describes one of our ViTs as a model of timm or transformers."""

import math

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.models.hub.family import Described, Library, Tensors
from hvdtrain.models.resampling import bicubic_matrix
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.vit import ViT

_TIMMS_SIZES = {"ti": "tiny", "s": "small", "b": "base", "l": "large"}


def describe_vit(vit: ViT, spec: ModelSpec, tensors: Tensors, size: tuple[int, int], library: Library) -> Described:
    side = size[0]
    if side != size[1]:
        raise InputError(f"a ViT is written for {library} at one square image size, and this one has {size}.")
    tensors = _with_flat_positions(vit, tensors, side // vit.patch)
    hidden = round(vit.mlp_ratio * vit.width)
    if library == "transformers":
        return _for_transformers(vit, _with_separate_qkv(tensors), side, hidden)
    if vit.pool != "token":
        raise InputError("timm's ViTs cannot pool both the class token and the mean. Export for transformers.")
    ratio = hidden / vit.width
    arguments = {
        "img_size": side,
        "patch_size": vit.patch,
        "embed_dim": vit.width,
        "depth": vit.depth,
        "num_heads": vit.heads,
        "mlp_ratio": ratio if int(ratio * vit.width) == hidden else math.nextafter(ratio, math.inf),
        "init_values": vit.layer_scale,
    }
    name = f"vit_{_TIMMS_SIZES[spec.name[4:-2]]}_patch16_224"
    return Described(name, {"model_args": arguments, "pretrained_cfg": {"fixed_input_size": True}}, tensors)


def _for_transformers(vit: ViT, tensors: Tensors, side: int, hidden: int) -> Described:
    """transformers' ViT has no layer scale and reads the class token alone. Its DINOv2 serves for all the others."""
    width = vit.width
    config: dict[str, object] = {
        "image_size": side,
        "patch_size": vit.patch,
        "hidden_size": width,
        "num_hidden_layers": vit.depth,
        "num_attention_heads": vit.heads,
        "layer_norm_eps": vit.epsilon,
    }
    if vit.pool == "token" and not vit.layer_scale:
        if "head/kernel" not in tensors:  # ViTModel has a pooler, which would otherwise be random
            tensors |= {"pooler/kernel": np.eye(width, dtype=np.float32), "pooler/bias": np.zeros(width, np.float32)}
            config["pooler_act"] = "linear"
        return Described("ViT", {"model_type": "vit", **config, "intermediate_size": hidden}, tensors)
    if hidden % width:
        raise InputError("transformers' DINOv2 needs a whole number as mlp_ratio. Export for timm.")
    blocks = range(1, vit.depth + 1)
    scales = [f"block{block}_{branch}_layer_scale/kernel" for block in blocks for branch in ("attention", "mlp")]
    tensors = dict.fromkeys(scales, np.ones((1, width), np.float32)) | tensors
    tensors["mask_class_token/kernel"] = np.zeros((width, 1), np.float32)
    if (head := tensors.get("head/kernel")) is not None:  # its head also reads the mean of the patches
        tensors["head/kernel"] = np.pad(head, [(0, 2 * width - len(head)), (0, 0)])
    return Described("Dinov2", {"model_type": "dinov2", **config, "mlp_ratio": hidden // width}, tensors, "dinov2")


def _with_flat_positions(vit: ViT, tensors: Tensors, grid: int) -> Tensors:
    """Resamples the position embedding to the export's own grid, since each library resamples in its own way."""
    matrix = np.asarray(bicubic_matrix(np.ones(grid, np.float32), vit.grid, vit.antialias))
    positions = np.einsum("ih,jw,hwc->ijc", matrix, matrix, tensors["stem_position_embedding/kernel"], optimize=True)
    with_token = np.pad(positions.reshape(1, grid**2, vit.width), [(0, 0), (1, 0), (0, 0)])
    token = tensors["stem_class_token/kernel"][None]
    return tensors | {"stem_position_embedding/kernel": with_token, "stem_class_token/kernel": token}


def _with_separate_qkv(tensors: Tensors) -> Tensors:
    separate = {name: it for name, it in tensors.items() if "_qkv/" not in name}
    for name in tensors.keys() - separate.keys():
        for role, part in zip(("query", "key", "value"), np.split(tensors[name], 3, axis=-1), strict=True):
            separate[name.replace("qkv", role)] = part
    return separate
