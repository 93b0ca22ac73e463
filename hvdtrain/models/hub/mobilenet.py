"""Maps the tensor names of MobileNetV2 in timm, torchvision and transformers to ours."""

from collections.abc import Iterator

from hvdtrain.errors import InputError
from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.family import IN_SEQUENTIAL, TORCH_BN_EPSILON, Family, Found, Tensors, any_matches, shape_of
from hvdtrain.models.mobilenet import STAGES

_BLOCK = r"blocks\.(?P<s>[1-6])\.(?P<b>\d)\."
_GOOGLES_EPSILON = 1e-3
_OUR_BLOCKS = [f"stage{stage}_block{n + 1}" for stage, (_, _, blocks, _) in enumerate(STAGES, 1) for n in range(blocks)]


def _torchvisions_layers() -> Iterator[tuple[str, str]]:
    """Yields name patterns for torchvision.

    torchvision numbers the stem, the blocks and the last convolution in one sequence, and likewise a block's layers."""
    units = {"0": "stem", str(len(_OUR_BLOCKS) + 1): "final"}
    for index, block in enumerate(_OUR_BLOCKS, 1):
        roles = ["expand", "depthwise"] if index > 1 else ["depthwise"]
        units |= {rf"{index}\.conv\.{place}": f"{block}_{role}" for place, role in enumerate(roles)}
        yield rf"features\.{index}\.conv\.{len(roles)}", f"{block}_project_conv"
        yield rf"features\.{index}\.conv\.{len(roles) + 1}", f"{block}_project_bn"
    for pattern, unit in units.items():
        yield rf"features\.{pattern}\.0", f"{unit}_conv"
        yield rf"features\.{pattern}\.1", f"{unit}_bn"


def _transformers_layers() -> Iterator[tuple[str, str]]:
    """Yields patterns for transformers, which puts the first block in the stem and numbers the rest in order."""
    units = {r"conv_stem\.first_conv": "stem", "conv_1x1": "final"}
    for index, block in enumerate(_OUR_BLOCKS):
        theirs = rf"layer\.{index - 1}" if index else "conv_stem"
        for part, role in {"expand_1x1": "expand", "conv_3x3": "depthwise", "reduce_1x1": "project"}.items():
            units[rf"{theirs}\.{part}"] = f"{block}_{role}"
    for pattern, unit in units.items():
        yield rf"(?:mobilenet_v2\.)?{pattern}\.convolution", f"{unit}_conv"
        yield rf"(?:mobilenet_v2\.)?{pattern}\.normalization", f"{unit}_bn"


def _identify(tensors: Tensors, config: Config) -> Found:
    is_googles = config.is_transformers
    last_channels = STAGES[-1][1]
    alpha = shape_of(tensors, f"stage{len(STAGES)}_block1_project_bn/gamma", 1)[0] / last_channels
    options = {
        "alpha": config.settings.get("depth_multiplier", alpha),
        "tf_padding": config.settings.get("tf_padding", is_googles),
    }
    epsilon = config.settings.get("layer_norm_eps", _GOOGLES_EPSILON if is_googles else TORCH_BN_EPSILON)
    if not isinstance(epsilon, float) or not 0 < epsilon < 1:
        raise InputError(f"its config.json has layer_norm_eps {epsilon!r:.80}, which should be between 0 and 1.")
    return Found("mobilenet_v2", tensors, options, {}, epsilon)


MOBILENET = Family(
    "MobileNetV2",
    model_types=("mobilenet_v2",),
    architectures=r"mobilenetv2_\d{3}",
    layers={
        "conv_stem": "stem_conv",
        "bn1": "stem_bn",
        r"blocks\.0\.0\.conv_dw": "stage1_block1_depthwise_conv",
        r"blocks\.0\.0\.bn1": "stage1_block1_depthwise_bn",
        r"blocks\.0\.0\.conv_pw": "stage1_block1_project_conv",
        r"blocks\.0\.0\.bn2": "stage1_block1_project_bn",
        _BLOCK + "conv_pw": "stage{}_block{}_expand_conv",
        _BLOCK + "bn1": "stage{}_block{}_expand_bn",
        _BLOCK + "conv_dw": "stage{}_block{}_depthwise_conv",
        _BLOCK + "bn2": "stage{}_block{}_depthwise_bn",
        _BLOCK + "conv_pwl": "stage{}_block{}_project_conv",
        _BLOCK + "bn3": "stage{}_block{}_project_bn",
        "conv_head": "final_conv",
        "bn2": "final_bn",
        f"classifier{IN_SEQUENTIAL}": "head",
        **dict(_torchvisions_layers()),
        **dict(_transformers_layers()),
    },
    identify=_identify,
    implied=lambda names, _: {"model_type": "mobilenet_v2"} if any_matches(r"first_conv\.", names) else {},
    supported={
        "hidden_act": ("relu6",),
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
