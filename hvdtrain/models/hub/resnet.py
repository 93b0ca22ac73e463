"""Maps the tensor names of ResNets in timm, torchvision and transformers to ours, and back."""

from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.family import (
    TORCH_BN_EPSILON,
    Described,
    Family,
    Found,
    Library,
    Tensors,
    any_matches,
    blocks_by_stage,
)
from hvdtrain.models.resnet import RESNETS, ResNet
from hvdtrain.models.spec import ModelSpec

_IMAGENET_RESNETS = {name: it for name, it in RESNETS.items() if not it.small_images}
_NAMES = {it: name for name, it in _IMAGENET_RESNETS.items()}
_HIDDEN_SIZES = ([64, 128, 256, 512], [256, 512, 1024, 2048])  # without and with bottlenecks


def _identify(tensors: Tensors, config: Config) -> Found:
    blocks = tuple(blocks_by_stage(tensors))
    resnet = ResNet.model_construct(blocks=blocks, bottleneck=any_matches("_conv3/", tensors))
    if resnet not in _NAMES:
        raise InputError(f"has {blocks} blocks a stage, which is none of our ResNets.")
    return Found(_NAMES[resnet], tensors, {}, _shape(resnet) | {"layers": list(blocks)}, TORCH_BN_EPSILON)


def _describe(resnet: ResNet, spec: ModelSpec, tensors: Tensors, size: tuple[int, int], library: Library) -> Described:
    name = _NAMES.get(resnet.model_copy(update={"zero_init_residual": True}))
    if not name or spec.blur_pool:
        raise InputError(
            f"only a plain {', '.join(_IMAGENET_RESNETS)} can be written for {library}, with the usual stem and width, "
            "and no blur_pool."
        )
    if library == "timm":
        return Described(name, {}, tensors)
    return Described("ResNet", {"model_type": "resnet", **_shape(resnet)}, tensors)


def _shape(resnet: ResNet) -> dict[str, Any]:
    return {
        "depths": list(resnet.blocks),
        "hidden_sizes": _HIDDEN_SIZES[resnet.bottleneck],
        "layer_type": "bottleneck" if resnet.bottleneck else "basic",
    }


RESNET = Family(
    "ResNet",
    model_types=("resnet",),
    architectures=rf"(tv_|ssl_|swsl_|gluon_)?({'|'.join(_IMAGENET_RESNETS)})(_v1b)?",  # with timm's older names
    ours=ResNet,
    names={
        "timm": {
            "conv1": "stem_conv",
            "bn1": "stem_bn",
            "layer{S}.{b}.conv{C}": "stage{S}_block{B}_conv{C}",
            "layer{S}.{b}.bn{C}": "stage{S}_block{B}_bn{C}",
            "layer{S}.{b}.downsample.0": "stage{S}_block{B}_shortcut_conv",
            "layer{S}.{b}.downsample.1": "stage{S}_block{B}_shortcut_bn",
            "fc": "head",
        },
        "transformers": {
            "embedder.embedder.convolution": "stem_conv",
            "embedder.embedder.normalization": "stem_bn",
            "encoder.stages.{s}.layers.{b}.layer.{c}.convolution": "stage{S}_block{B}_conv{C}",
            "encoder.stages.{s}.layers.{b}.layer.{c}.normalization": "stage{S}_block{B}_bn{C}",
            "encoder.stages.{s}.layers.{b}.shortcut.convolution": "stage{S}_block{B}_shortcut_conv",
            "encoder.stages.{s}.layers.{b}.shortcut.normalization": "stage{S}_block{B}_shortcut_bn",
            "classifier.1": "head",
            "classifier": "head",
        },
    },
    describe=_describe,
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
