"""Maps the tensor names of MobileNetV2 in timm, torchvision and transformers to ours, and back."""

from collections.abc import Iterator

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
    shape_of,
)
from hvdtrain.models.mobilenet import STAGES, MobileNetV2
from hvdtrain.models.spec import ModelSpec

_TIMM = {
    "conv_stem": "stem_conv",
    "bn1": "stem_bn",
    "blocks.0.0.bn1": "stage1_block1_depthwise_bn",  # the first block does not expand
    "blocks.0.0.conv_pw": "stage1_block1_project_conv",
    "blocks.0.0.bn2": "stage1_block1_project_bn",
    "blocks.{s}.{b}.conv_pw": "stage{S}_block{B}_expand_conv",
    "blocks.{s}.{b}.bn1": "stage{S}_block{B}_expand_bn",
    "blocks.{s}.{b}.conv_dw": "stage{S}_block{B}_depthwise_conv",
    "blocks.{s}.{b}.bn2": "stage{S}_block{B}_depthwise_bn",
    "blocks.{s}.{b}.conv_pwl": "stage{S}_block{B}_project_conv",
    "blocks.{s}.{b}.bn3": "stage{S}_block{B}_project_bn",
    "conv_head": "final_conv",
    "bn2": "final_bn",
    "classifier": "head",
}
_TIMMS_ALPHAS = (0.35, 0.5, 0.75, 1, 1.4)
_GOOGLES_EPSILON = 1e-3
_OUR_BLOCKS = [f"stage{stage}_block{n + 1}" for stage, (_, _, blocks, _) in enumerate(STAGES, 1) for n in range(blocks)]


def _torchvisions_layers() -> Iterator[tuple[str, str]]:
    """Yields the names of torchvision.

    torchvision numbers the stem, the blocks and the last convolution in one sequence, and likewise a block's layers."""
    units = {"0": "stem", str(len(_OUR_BLOCKS) + 1): "final"}
    for index, block in enumerate(_OUR_BLOCKS, 1):
        roles = ["expand", "depthwise"] if index > 1 else ["depthwise"]
        units |= {f"{index}.conv.{place}": f"{block}_{role}" for place, role in enumerate(roles)}
        yield f"features.{index}.conv.{len(roles)}", f"{block}_project_conv"
        yield f"features.{index}.conv.{len(roles) + 1}", f"{block}_project_bn"
    for theirs, unit in units.items():
        yield f"features.{theirs}.0", f"{unit}_conv"
        yield f"features.{theirs}.1", f"{unit}_bn"


def _transformers_layers() -> Iterator[tuple[str, str]]:
    """Yields the names of transformers, which puts the first block in the stem and numbers the rest in order."""
    units = {"conv_stem.first_conv": "stem", "conv_1x1": "final"}
    for index, block in enumerate(_OUR_BLOCKS):
        theirs = f"layer.{index - 1}" if index else "conv_stem"
        for part, role in {"expand_1x1": "expand", "conv_3x3": "depthwise", "reduce_1x1": "project"}.items():
            units[f"{theirs}.{part}"] = f"{block}_{role}"
    for theirs, unit in units.items():
        yield f"{theirs}.convolution", f"{unit}_conv"
        yield f"{theirs}.normalization", f"{unit}_bn"
    yield "classifier", "head"


def _identify(tensors: Tensors, config: Config) -> Found:
    is_googles = config.is_transformers
    last_channels = STAGES[-1][1]
    alpha = shape_of(tensors, f"stage{len(STAGES)}_block1_project_bn/gamma", 1)[0] / last_channels
    options = {
        "alpha": config.settings.get("depth_multiplier", alpha),
        "tf_padding": config.settings.get("tf_padding", is_googles or config.settings.get("pad_type") == "same"),
    }
    epsilon = config.settings.get("layer_norm_eps", _GOOGLES_EPSILON if is_googles else TORCH_BN_EPSILON)
    if not isinstance(epsilon, float) or not 0 < epsilon < 1:
        raise InputError(f"its config.json has layer_norm_eps {epsilon!r:.80}, which should be between 0 and 1.")
    return Found("mobilenet_v2", tensors, options, {}, epsilon)


def _describe(
    model: MobileNetV2, spec: ModelSpec, tensors: Tensors, size: tuple[int, int], library: Library
) -> Described:
    if library == "transformers":
        config = {"depth_multiplier": model.alpha, "tf_padding": model.tf_padding, "layer_norm_eps": TORCH_BN_EPSILON}
        return Described("MobileNetV2", {"model_type": "mobilenet_v2", **config}, tensors)
    if model.alpha not in _TIMMS_ALPHAS:
        raise InputError(f"timm has MobileNetV2 only with an alpha among {_TIMMS_ALPHAS}, not {model.alpha:g}.")
    arguments = {"pad_type": "same" if model.tf_padding else ""}
    return Described(f"mobilenetv2_{round(100 * model.alpha):03}", {"model_args": arguments}, tensors)


MOBILENET = Family(
    "MobileNetV2",
    model_types=("mobilenet_v2",),
    architectures=r"mobilenetv2_\d{3}",
    ours=MobileNetV2,
    names={
        "timm": _TIMM,
        "transformers": dict(_transformers_layers()),
        "torchvision": dict(_torchvisions_layers()),
    },
    describe=_describe,
    identify=_identify,
    implied=lambda names, _: {"model_type": "mobilenet_v2"} if any_matches(r"first_conv\.", names) else {},
    supported={
        "hidden_act": ("relu6",),
        "pad_type": ("", "same"),
        "global_pool": ("avg",),
        "output_stride": (32,),
        "expand_ratio": (6,),
        "depth_divisible_by": (8,),
        "min_depth": (8,),
        "first_layer_is_expansion": (True,),
        "finegrained_output": (True,),
    },
    followed=("depth_multiplier", "tf_padding", "layer_norm_eps"),
)
