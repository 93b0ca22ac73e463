"""Maps the tensor names of ResNets in timm, torchvision and transformers to ours."""

from hvdtrain.errors import InputError
from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.family import (
    IN_SEQUENTIAL,
    TORCH_BN_EPSILON,
    Family,
    Found,
    Tensors,
    any_matches,
    blocks_by_stage,
)
from hvdtrain.models.resnet import RESNETS

_IMAGENET_RESNETS = {name: it for name, it in RESNETS.items() if not it.small_images}
_BLOCK = r"(?:resnet\.)?encoder\.stages\.(?P<s>\d)\.layers\.(?P<b>\d+)"
_HIDDEN_SIZES = ([64, 128, 256, 512], [256, 512, 1024, 2048])  # without and with bottlenecks


def _identify(tensors: Tensors, config: Config) -> Found:
    blocks = tuple(blocks_by_stage(tensors))
    bottleneck = any("_conv3/" in name for name in tensors)
    for name, resnet in _IMAGENET_RESNETS.items():
        if (resnet.blocks, resnet.bottleneck) == (blocks, bottleneck):
            shown = {
                "depths": list(blocks),
                "layers": list(blocks),
                "hidden_sizes": _HIDDEN_SIZES[bottleneck],
                "layer_type": "bottleneck" if bottleneck else "basic",
            }
            return Found(name, tensors, {}, shown, TORCH_BN_EPSILON)
    raise InputError(f"has {blocks} blocks a stage, which is none of our ResNets.")


RESNET = Family(
    "ResNet",
    model_types=("resnet",),
    architectures=rf"(tv_|ssl_|swsl_|gluon_)?({'|'.join(_IMAGENET_RESNETS)})(_v1b)?",  # with timm's older names
    layers={
        r"conv1|(?:resnet\.)?embedder\.embedder\.convolution": "stem_conv",
        r"bn1|(?:resnet\.)?embedder\.embedder\.normalization": "stem_bn",
        f"(?:fc|classifier){IN_SEQUENTIAL}": "head",
        r"layer(\d)\.(?P<b>\d+)\.conv(\d)": "stage{}_block{}_conv{}",
        r"layer(\d)\.(?P<b>\d+)\.bn(\d)": "stage{}_block{}_bn{}",
        r"layer(\d)\.(?P<b>\d+)\.downsample\.0": "stage{}_block{}_shortcut_conv",
        r"layer(\d)\.(?P<b>\d+)\.downsample\.1": "stage{}_block{}_shortcut_bn",
        rf"{_BLOCK}\.layer\.(?P<c>\d)\.convolution": "stage{}_block{}_conv{}",
        rf"{_BLOCK}\.layer\.(?P<c>\d)\.normalization": "stage{}_block{}_bn{}",
        rf"{_BLOCK}\.shortcut\.convolution": "stage{}_block{}_shortcut_conv",
        rf"{_BLOCK}\.shortcut\.normalization": "stage{}_block{}_shortcut_bn",
    },
    identify=_identify,
    implied=lambda names, _: {"model_type": "resnet"} if any_matches(r"embedder\.", names) else {},
    supported={
        "depths": tuple(list(it.blocks) for it in _IMAGENET_RESNETS.values()),
        "hidden_sizes": _HIDDEN_SIZES,
        "embedding_size": (64,),
        "hidden_act": ("relu",),
        "downsample_in_bottleneck": (False,),
        "downsample_in_first_stage": (False,),
        "global_pool": ("avg",),
        "act_layer": ("relu",),
        "aa_layer": (None,),
        "output_stride": (32,),
        "avg_down": (False,),
    },
    shape_keys=("depths", "layers", "hidden_sizes", "layer_type"),
)
