"""Converts a model's files into our model spec and tensors."""

import re
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.convnext import CONVNEXT
from hvdtrain.models.hub.family import Family, Tensors, shape_of
from hvdtrain.models.hub.files import PROCESSOR_FILE, ModelFiles
from hvdtrain.models.hub.mobilenet import MOBILENET
from hvdtrain.models.hub.preprocessing import Processor, TimmPreprocessing
from hvdtrain.models.hub.resnet import RESNET
from hvdtrain.models.hub.vit import VIT
from hvdtrain.models.registry import ARCHITECTURES
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import with_two_outputs
from hvdtrain.strategy.table import View

FAMILIES = (RESNET, VIT, CONVNEXT, MOBILENET)
_CHOICE = "hvdtrain reads plain ResNets, ViT, DeiT with no distillation token, DINOv2, ConvNeXt and MobileNetV2"


def read_model(source: str) -> tuple[ModelSpec, Tensors, View]:
    """Returns the model's spec, its tensors, and its evaluation crop.

    Every config key and every tensor is either used, known to be harmless, or rejected. The config's keys are checked
    before the weights are downloaded."""
    files = ModelFiles(source)
    stated = files.config()
    config = Config.from_json(stated)
    family = _family_named_by(config)
    processor = {} if config.architecture else files.processor()  # timm reads no such file
    if family:
        family.check(config, bool(processor))
        _preprocessing(family, config, processor)
    theirs = files.tensors()
    if family:
        tensors = family.converted(theirs)
    else:
        family = _family_with_most_of(theirs)
        tensors = family.converted(theirs)
        implied = family.implied(theirs, tensors)
        family.check(config, bool(processor) or "model_type" in implied)
        config = Config.from_json({**stated, "pretrained_cfg": implied | config.pretrained_cfg})
    preprocessing = _preprocessing(family, config, processor)
    found = family.identify(tensors, config)
    family.check_shapes(config, found)

    classes, tensors, multi_label = _classes_and_head(found.tensors, config)
    spec = ModelSpec(
        found.name,
        classes,
        normalisation=preprocessing.normalisation(),
        options=found.options,
        bn_epsilon=found.bn_epsilon,
        multi_label=multi_label,
    )
    if found.name in ARCHITECTURES:
        ARCHITECTURES[found.name].for_spec(spec)  # refuses a config's impossible values
    return spec, tensors, preprocessing.view()


def _preprocessing(family: Family, config: Config, processor: dict[str, Any]) -> TimmPreprocessing | Processor:
    """Returns the model's preprocessing, or raises InputError if its normalisation is unknown.

    Guessing would be unsafe. For example, Google's and Meta's ViTs are normalised differently."""
    found = config.preprocessing(processor, family.model_types[0])
    if found is None:
        raise InputError(
            f"has no {PROCESSOR_FILE}, which says how its images are normalised and cropped. Copy it from the model "
            "that these weights began as, or call save_pretrained on the image processor too."
        )
    is_imagenets = family is not VIT or re.match(r"deit|.*dinov2", config.architecture or "")
    if isinstance(found, TimmPreprocessing) and not (is_imagenets or {"mean", "std"} <= config.settings.keys()):
        raise InputError(
            "does not say how its images are normalised, and ViTs differ in that. Put its config.json beside the "
            'weights, or one such as {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5], "num_heads": 12}.'
        )
    found.view()  # refuses a crop that we cannot make
    return found


def _classes_and_head(tensors: Tensors, config: Config) -> tuple[tuple[str, ...], Tensors, bool]:
    """Returns the class names, the tensors with one output for each, and whether the model is multi-label."""
    if "head/bias" not in tensors:
        return (), tensors, False
    outputs = shape_of(tensors, "head/bias", 1)[0] - config.label_offset
    if outputs < 1:
        raise InputError(f"its config.json has label_offset {config.label_offset}, which leaves its head no output.")
    classes = config.class_names(outputs)
    kept = min(outputs, len(classes))  # Google's heads begin with a background class that no image has
    tensors = tensors | {name: it[..., -kept:] for name, it in tensors.items() if name.startswith("head/")}
    if outputs == 1:
        return classes, with_two_outputs(tensors, "head/"), False
    return classes, tensors, config.problem_type == "multi_label_classification"


def _family_named_by(config: Config) -> Family | None:
    if not (config.architecture or config.model_type):
        return None
    for family in FAMILIES:
        if config.architecture and re.fullmatch(rf"({family.architectures})(\..+)?", config.architecture):
            return family
        if config.is_transformers and config.model_type in family.model_types:
            return family
    key = "architecture" if config.architecture else "model_type"
    variant = ", a DeiT with a distillation token" if re.match(r"deit$|deit.*distilled", config.settings[key]) else ""
    raise InputError(f"its config.json has {key} {config.settings[key]!r:.80}{variant}, and {_CHOICE}.")


def _family_with_most_of(theirs: Tensors) -> Family:
    known = [sum(map(family.knows, theirs)) for family in FAMILIES]
    if 2 * max(known) <= len(theirs):
        raise InputError(f"its tensors do not have the names that timm, torchvision or transformers give. {_CHOICE}.")
    return FAMILIES[known.index(max(known))]
