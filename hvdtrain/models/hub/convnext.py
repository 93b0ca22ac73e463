"""Maps the tensor names of ConvNeXt in timm, torchvision and transformers to ours, and back."""

from collections.abc import Iterator

from hvdtrain.errors import InputError
from hvdtrain.models.convnext import ConvNeXt
from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.family import (
    Described,
    Family,
    Found,
    Library,
    Tensors,
    any_matches,
    blocks_by_stage,
    shape_of,
)
from hvdtrain.models.spec import ModelSpec
from hvdtrain.strategy.model_names import PRESETS

_BLOCK = "stage{S}_block{B}_"
_TIMM = {
    "stem.0": "stem_conv",
    "stem.1": "stem_norm",
    "stages.{s}.downsample.0": "stage{S}_block1_downsample_norm",
    "stages.{s}.downsample.1": "stage{S}_block1_downsample_conv",
    "stages.{s}.blocks.{b}.conv_dw": _BLOCK + "depthwise",
    "stages.{s}.blocks.{b}.norm": _BLOCK + "norm",
    "stages.{s}.blocks.{b}.mlp.fc{N}": _BLOCK + "mlp{N}",
    "stages.{s}.blocks.{b}.gamma": _BLOCK + "layer_scale",
    "head.norm": "head_norm",
    "head.fc": "head",
}
_TRANSFORMERS = {
    "embeddings.patch_embeddings": "stem_conv",
    "embeddings.layernorm": "stem_norm",
    "encoder.stages.{s}.downsampling_layer.0": "stage{S}_block1_downsample_norm",
    "encoder.stages.{s}.downsampling_layer.1": "stage{S}_block1_downsample_conv",
    "encoder.stages.{s}.layers.{b}.dwconv": _BLOCK + "depthwise",
    "encoder.stages.{s}.layers.{b}.layernorm": _BLOCK + "norm",
    "encoder.stages.{s}.layers.{b}.pwconv{N}": _BLOCK + "mlp{N}",
    "encoder.stages.{s}.layers.{b}.layer_scale_parameter": _BLOCK + "layer_scale",
    "layernorm": "head_norm",
    "classifier": "head",
}
_TIMMS_NAMES = {"convnext_t": "convnext_tiny", "convnext_s": "convnext_small", "convnext_b": "convnext_base"}


def _torchvisions_layers() -> Iterator[tuple[str, str]]:
    """Yields the names of torchvision, which numbers the stem, stages and downsampling layers in one sequence."""
    yield "features.0.0", "stem_conv"
    yield "features.0.1", "stem_norm"
    yield "classifier.0", "head_norm"
    roles = {"block.0": "depthwise", "block.2": "norm", "block.3": "mlp1", "block.5": "mlp2"}
    for stage in range(1, 5):
        for theirs, role in (roles | {"layer_scale": "layer_scale"}).items():
            yield f"features.{2 * stage - 1}.{{b}}.{theirs}", f"stage{stage}_block{{B}}_{role}"
    for stage in range(2, 5):
        yield f"features.{2 * stage - 2}.0", f"stage{stage}_block1_downsample_norm"
        yield f"features.{2 * stage - 2}.1", f"stage{stage}_block1_downsample_conv"


def _identify(tensors: Tensors, config: Config) -> Found:
    # timm's smallest models hold their dense layers as 1x1 convolutions.
    tensors = {name: it[0, 0] if "_mlp" in name and it.shape[:-2] == (1, 1) else it for name, it in tensors.items()}
    patch, _, _, width = shape_of(tensors, "stem_conv/kernel", 4)
    depths = blocks_by_stage(tensors)
    widths = [shape_of(tensors, f"stage{stage + 1}_block1_norm/gamma", 1)[0] for stage in range(len(depths))]
    options = {
        "depths": depths,
        "widths": widths,
        "patch": patch,
        "layer_scale": 1e-6 if "stage1_block1_layer_scale/kernel" in tensors else None,
        "head_epsilon": config.settings.get("layer_norm_eps", 1e-12 if config.is_transformers else 1e-6),
    }
    presets = (name for name in PRESETS if name.startswith("convnext_"))
    name = min(presets, key=lambda it: (abs(PRESETS[it]["widths"][0] - width), PRESETS[it]["depths"] != depths))
    shown = {"depths": depths, "dims": widths, "hidden_sizes": widths, "num_stages": len(depths), "patch_size": patch}
    return Found(name, tensors, options, shown)


def _describe(model: ConvNeXt, spec: ModelSpec, tensors: Tensors, size: tuple[int, int], library: Library) -> Described:
    shape = {"depths": model.depths, "patch_size": model.patch}
    if library == "timm":
        if len(model.depths) != 4:
            raise InputError(f"timm's ConvNeXt has 4 stages, and this one has {len(model.depths)}.")
        if model.patch == 2:
            raise InputError("timm's ConvNeXt halves the image again after patches of 2. Export for transformers.")
        arguments = shape | {"dims": model.widths, "ls_init_value": model.layer_scale}
        return Described(_TIMMS_NAMES[spec.name], {"model_args": arguments}, tensors)
    config = {
        "model_type": "convnext",
        "num_stages": len(model.depths),
        "hidden_sizes": model.widths,
        "layer_scale_init_value": model.layer_scale or 0.0,
        "layer_norm_eps": model.head_epsilon,
    }
    return Described("ConvNext", config | shape, tensors)


CONVNEXT = Family(
    "ConvNeXt",
    model_types=("convnext",),
    architectures="convnext_(atto|femto|pico|nano|tiny|small|base|large|xlarge)",
    ours=ConvNeXt,
    names={"timm": _TIMM, "transformers": _TRANSFORMERS, "torchvision": dict(_torchvisions_layers())},
    describe=_describe,
    identify=_identify,
    implied=lambda names, _: {"model_type": "convnext"} if any_matches(r"embeddings\.", names) else {},
    supported={
        "conv_mlp": (False, True),
        "hidden_act": ("gelu",),
        "act_layer": ("gelu",),
        "global_pool": ("avg",),
        "output_stride": (32,),
    },
    shape_keys=("depths", "dims", "hidden_sizes", "num_stages", "patch_size"),
    followed=("layer_norm_eps",),
    first_values=("ls_init_value", "layer_scale_init_value"),
)
