"""Converts one of our models into the files that timm or transformers loads as its own."""

import json
import math
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from hvdtrain.datasets.imagenet import display_name
from hvdtrain.errors import InputError
from hvdtrain.models.hub.family import TORCH_BN_EPSILON, Described, Library, Tensors
from hvdtrain.models.hub.files import CONFIG_FILE, PROCESSOR_FILE, WEIGHTS_FILE
from hvdtrain.models.hub.names import in_torch_order, their_name
from hvdtrain.models.hub.preprocessing import scaled_side
from hvdtrain.models.hub.reading import FAMILIES
from hvdtrain.models.registry import MODELS
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import tensors_of, walk
from hvdtrain.strategy.table import View

PRODUCER = "hvdtrain"
_FILTERS = {"bilinear": 2, "bicubic": 3}  # as Pillow numbers them


def model_files(model: keras.Model, spec: ModelSpec, view: View, library: Library) -> dict[str, bytes]:
    """Returns the contents of each file by its name. Raises InputError for whatever the library cannot express."""
    architecture = MODELS.get(spec.name)
    if not (family := next((it for it in FAMILIES if isinstance(architecture, it.ours)), None)):
        raise InputError(f"{library} has no model like {spec.name}.")
    if view.flip_average:
        raise InputError(f"{library} cannot average over flips. Give --no-flip_average to export the model without.")
    if view.crop == "rect":
        raise InputError(f"{library} has no rectangular crops. Give --crop center to export the model with that crop.")
    if spec.white:
        raise InputError(f"{library} cannot scale images of more than 8 bits as this model's training did.")
    tensors = _with_torchs_epsilon(_with_plain_head(tensors_of(model), spec), model)
    described = family.describe(architecture.for_spec(spec), spec, tensors, view.image_size, library)  # type: ignore[union-attr]
    theirs = {}
    for ours, value in described.tensors.items():
        name = their_name(ours, family.names[described.spelling or library])
        if library == "transformers" and spec.classes and not ours.startswith("head/"):
            name = f"{described.config['model_type']}.{name}"
        theirs[name] = np.ascontiguousarray(in_torch_order(value, ours))
        if name.endswith(".running_var"):
            theirs[name.replace("running_var", "num_batches_tracked")] = np.zeros((), np.int64)
    documents = (_for_timm if library == "timm" else _for_transformers)(described, spec, view)
    if spec.multi_label and spec.classes:
        documents[CONFIG_FILE]["problem_type"] = "multi_label_classification"
    files = {name: json.dumps(it, indent=2).encode() + b"\n" for name, it in documents.items()}
    return {WEIGHTS_FILE: safetensors.numpy.save(theirs, {"format": "pt", "producer": PRODUCER})} | files


def _with_plain_head(tensors: Tensors, spec: ModelSpec) -> Tensors:
    """Multiplies an `embedding` layer into the head, since both are linear. A model without classes loses its head."""
    backbone = {name: it for name, it in tensors.items() if not name.startswith(("head/", "embedding/"))}
    if not spec.classes:
        return backbone
    kernel = tensors["head/kernel"]
    bias = tensors["head/bias"]
    if spec.embedding:
        bias = tensors["embedding/bias"] @ kernel + bias
        kernel = tensors["embedding/kernel"] @ kernel
    return backbone | {"head/kernel": kernel, "head/bias": bias}


def _with_torchs_epsilon(tensors: Tensors, model: keras.Model) -> Tensors:
    """Moves the difference between batch norm's epsilon and PyTorch's into the variances, to which it is added."""
    norms = {path: it for path, it in walk(model) if isinstance(it, keras.layers.BatchNormalization)}
    shifts = {f"{path}moving_variance": np.float32(it.epsilon - TORCH_BN_EPSILON) for path, it in norms.items()}
    return tensors | {name: tensors[name] + shift for name, shift in shifts.items()}


def _for_timm(described: Described, spec: ModelSpec, view: View) -> dict[str, dict[str, Any]]:
    side = view.image_size[0]
    scaled = _scaled_size(view)[0]
    crop_pct = side / scaled
    if math.floor(side / crop_pct) < scaled:  # timm rounds down
        crop_pct = math.nextafter(crop_pct, 0)
    mean, std = _on_unit_scale(spec)
    preprocessing = {
        "input_size": [3, *view.image_size],
        "interpolation": view.interpolation,
        "crop_pct": crop_pct,
        "crop_mode": "squash" if view.crop == "squash" else "center",
        "mean": mean,
        "std": std,
        "num_classes": spec.classes,
    }
    config = {"architecture": described.name, "num_classes": spec.classes, **described.config}
    config["pretrained_cfg"] = config.get("pretrained_cfg", {}) | preprocessing
    config["label_names"] = spec.class_names
    config["label_descriptions"] = {name: display_name(name) for name in spec.class_names}
    return {CONFIG_FILE: config}


def _for_transformers(described: Described, spec: ModelSpec, view: View) -> dict[str, dict[str, Any]]:
    """BiT's image processor serves every family, because it can make each of our crops."""
    height, width = view.image_size
    scaled_height, scaled_width = _scaled_size(view)
    if view.crop != "squash" and height != width:
        raise InputError("transformers has no central crop that is not square. Give --crop squash, or export for timm.")
    config = {
        "architectures": [described.name + ("ForImageClassification" if spec.classes else "Model")],
        **described.config,
    }
    if spec.classes:
        config["id2label"] = dict(enumerate(spec.class_names))
        config["label2id"] = {name: label for label, name in enumerate(spec.class_names)}
    mean, std = _on_unit_scale(spec)
    whole = {"height": scaled_height, "width": scaled_width}
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": whole if view.crop == "squash" else {"shortest_edge": scaled_height},
        "resample": _FILTERS[view.interpolation],
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "image_mean": mean,
        "image_std": std,
    }
    return {CONFIG_FILE: config, PROCESSOR_FILE: processor}


def _scaled_size(view: View) -> list[int]:
    """Returns the size that an image gets before it is cropped. Both libraries resize to whole pixels first."""
    if view.crop == "snapped":
        return [math.floor(side / view.crop_fraction + 1e-4) for side in view.image_size]
    return [scaled_side(side, view.crop_fraction) for side in view.image_size]


def _on_unit_scale(spec: ModelSpec) -> list[list[float]]:
    return [[round(it / 255, 9) for it in values] for values in (spec.normalisation.mean, spec.normalisation.std)]
