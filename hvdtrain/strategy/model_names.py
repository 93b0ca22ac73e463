"""The names that a table's `model` may have. Imports no TensorFlow, so that a login node can check them."""

import re
from typing import Any

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.strategy.values import means_nothing

DEFAULT_MODEL = "resnet50"
FROM_WEIGHTS = "auto"  # the `model` of a table that leaves the choice to its `pretrained`
_VIT_SIZES = {
    "ti": {"depth": 12, "width": 192, "heads": 3},
    "s": {"depth": 12, "width": 384, "heads": 6},
    "b": {"depth": 12, "width": 768, "heads": 12},
    "l": {"depth": 24, "width": 1024, "heads": 16},
}
# The names that stand for a family and some of its `model_options`.
PRESETS: dict[str, dict[str, Any]] = {
    **{f"vit_{size}16": options | {"patch": 16} for size, options in _VIT_SIZES.items()},
    **{f"vit_{size}14": _VIT_SIZES[size] | {"patch": 14, "grid": 16, "layer_scale": 1e-5} for size in "sbl"},
    "convnext_t": {"depths": [3, 3, 9, 3], "widths": [96, 192, 384, 768]},
    "convnext_s": {"depths": [3, 3, 27, 3], "widths": [96, 192, 384, 768]},
    "convnext_b": {"depths": [3, 3, 27, 3], "widths": [128, 256, 512, 1024]},
    "mobilenet_v2": {},
    "fastnet": {},
}
# timm's names for models of ours.
_TIMMS_NAMES = {
    **{f"convnext_{size}": f"convnext_{size[0]}" for size in ("tiny", "small", "base")},
    "vit_tiny_patch16_224": "vit_ti16",
    **{f"vit_{size}_patch16_224": f"vit_{size[0]}16" for size in ("small", "base", "large")},
    **{f"vit_{size}_patch14_dinov2": f"vit_{size[0]}14" for size in ("small", "base", "large")},
    "mobilenetv2_100": "mobilenet_v2",
}
# A test checks that both lists match what `models.registry` can build.
_RESNETS = "resnet8 resnet20 resnet18 resnet18_cifar resnet34 resnet50 resnet101 resnet152".split()  # noqa: SIM905
OWN_MODELS = [*_RESNETS, *PRESETS, "mlp"]
APPLICATIONS = """
    ConvNeXtBase ConvNeXtLarge ConvNeXtSmall ConvNeXtTiny ConvNeXtXLarge DenseNet121 DenseNet169 DenseNet201
    EfficientNetB0 EfficientNetB1 EfficientNetB2 EfficientNetB3 EfficientNetB4 EfficientNetB5 EfficientNetB6
    EfficientNetB7 EfficientNetV2B0 EfficientNetV2B1 EfficientNetV2B2 EfficientNetV2B3 EfficientNetV2L
    EfficientNetV2M EfficientNetV2S InceptionResNetV2 InceptionV3 MobileNet MobileNetV2 MobileNetV3Large
    MobileNetV3Small NASNetLarge NASNetMobile ResNet101 ResNet101V2 ResNet152 ResNet152V2 ResNet50 ResNet50V2
    VGG16 VGG19 Xception
""".split()  # noqa: SIM905


def canonical_name(name: str) -> str:
    """Returns the standard spelling of a model's name, or raises InputError if the name is unknown.

    `resnet50` is our model and `ResNet50` is Keras's. Where only one such model exists, case is ignored."""
    known = [*OWN_MODELS, *APPLICATIONS]
    if ":" in name or name in (*known, FROM_WEIGHTS):
        return name
    if ours := _TIMMS_NAMES.get(name.lower().replace("-", "_")):
        return ours
    by_letters = {_letters(other): other for other in reversed(known)} | {"mobilenetv2": "MobileNetV2"}
    if match := by_letters.get(_letters(name)):
        return match
    raise InputError(
        f"unknown model {name!r}.{did_you_mean(name, map(str.lower, known))} Use one of {', '.join(OWN_MODELS)}, "
        "a name from keras.applications, or package.module:function."
    )


def is_keras_source(source: str) -> bool:
    """Returns whether `source` names Keras weights, which do not say which model they are for."""
    return source == "keras" or source.endswith((".h5", ".keras"))


def names_its_model(pretrained: object) -> bool:
    return not (means_nothing(pretrained) or is_keras_source(str(pretrained).strip()))


def _letters(name: str) -> str:
    return re.sub("[-_/]", "", name.lower())
