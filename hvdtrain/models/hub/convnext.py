"""Maps the tensor names of ConvNeXt in timm, torchvision and transformers to ours."""

from collections.abc import Iterator

from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.family import IN_SEQUENTIAL, Family, Found, Tensors, any_matches, blocks_by_stage, shape_of
from hvdtrain.strategy.model_names import PRESETS

_ROOT = r"(?:convnext\.)?"
_STAGE = rf"(?:{_ROOT}encoder\.)?stages\.(?P<s>\d)\."
_BLOCK = _STAGE + r"(?:blocks|layers)\.(?P<b>\d+)\."


def _torchvisions_layers() -> Iterator[tuple[str, str]]:
    """Yields name patterns for torchvision, which numbers the stem, stages and downsampling layers in one sequence."""
    yield r"features\.0\.0", "stem_conv"
    yield r"features\.0\.1", "stem_norm"
    yield r"classifier\.0", "head_norm"
    roles = {r"block\.0": "depthwise", r"block\.2": "norm", r"block\.3": "mlp1", r"block\.5": "mlp2"}
    for stage in range(1, 5):
        for theirs, role in (roles | {"layer_scale": "layer_scale"}).items():
            yield rf"features\.{2 * stage - 1}\.(?P<b>\d+)\.{theirs}", f"stage{stage}_block{{}}_{role}"
    for stage in range(2, 5):
        yield rf"features\.{2 * stage - 2}\.0", f"stage{stage}_block1_downsample_norm"
        yield rf"features\.{2 * stage - 2}\.1", f"stage{stage}_block1_downsample_conv"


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


CONVNEXT = Family(
    "ConvNeXt",
    model_types=("convnext",),
    architectures="convnext_(atto|femto|pico|nano|tiny|small|base|large|xlarge)",
    layers={
        **dict(_torchvisions_layers()),
        rf"stem\.0|{_ROOT}embeddings\.patch_embeddings": "stem_conv",
        rf"stem\.1|{_ROOT}embeddings\.layernorm": "stem_norm",
        rf"head\.norm|{_ROOT}layernorm": "head_norm",
        rf"(?:head\.fc|classifier){IN_SEQUENTIAL}": "head",
        _STAGE + r"(?:downsample|downsampling_layer)\.0": "stage{}_block1_downsample_norm",
        _STAGE + r"(?:downsample|downsampling_layer)\.1": "stage{}_block1_downsample_conv",
        _BLOCK + r"(?:conv_dw|dwconv)": "stage{}_block{}_depthwise",
        _BLOCK + r"(?:norm|layernorm)": "stage{}_block{}_norm",
        _BLOCK + r"(?:mlp\.fc|pwconv)(\d)": "stage{}_block{}_mlp{}",
        _BLOCK + r"(?:gamma|layer_scale_parameter)": "stage{}_block{}_layer_scale",
    },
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
