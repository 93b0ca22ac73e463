"""Reads Keras's ImageNet weights, and `.weights.h5`, `.h5` and `.keras` files.

Only the arrays are read. The model that a file describes is never deserialised, because it may contain code."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import h5py  # type: ignore[import-untyped]
import keras
import numpy as np

from hvdtrain.datasets.imagenet import imagenet_synsets
from hvdtrain.datasets.labels import numbered_classes
from hvdtrain.errors import InputError
from hvdtrain.locations import user_path
from hvdtrain.models.applications import (
    application,
    application_names,
    application_normalisation,
    application_side,
    is_of_fixed_size,
)
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import head_of, tensors_of, with_two_outputs
from hvdtrain.strategy.table import View

_Shapes = Counter[tuple[int, ...]]
_NO_WEIGHT = r"(^|/)(optimizer|_?(compile_)?metrics)"


def read_keras_weights(source: str, target: ModelSpec) -> tuple[ModelSpec, dict[str, np.ndarray], View]:
    side = application_side(target.name)
    size = (target.input_shape[0] or side, target.input_shape[1] or side) if target.takes_images else (side, side)
    if target.name in application_names():
        target = replace(target, normalisation=application_normalisation(target.name), input_shape=(*size, 3))
    spec, model = _downloaded(target) if source == "keras" else _from_file(source, target)
    if spec.class_names == imagenet_synsets() and target.name in application_names():
        size = size if is_of_fixed_size(target.name) else (side, side)
    tensors = tensors_of(model)
    if any(re.search(r"(^|/)normalization[^/]*/mean$", name) for name in tensors):
        # A Normalization layer computes with a copy of its statistics, so assigning our tensors would not affect it.
        raise InputError(
            f"pretrained {source}: {target.name} keeps its input statistics in a Normalization layer, which "
            "hvdtrain cannot restore. Choose another model, such as EfficientNetV2S."
        )
    if spec.classes == 1:
        spec = replace(spec, class_names=tuple(numbered_classes(2)))
        tensors = with_two_outputs(tensors, head_of(model)[0])
    return spec, tensors, View(image_size=size, crop="center", crop_fraction=0.875)


def _downloaded(target: ModelSpec) -> tuple[ModelSpec, keras.Model]:
    if target.name not in application_names():
        raise InputError(f"pretrained: keras needs a keras.applications model such as ResNet50, not {target.name}.")
    spec = _with_classes(target, imagenet_synsets())
    try:
        return spec, application(spec, weights="imagenet")
    except Exception as error:  # Keras raises a bare Exception for a failed download
        raise InputError(
            f"Keras's ImageNet weights for {target.name} cannot be loaded: {error} "
            "On a host with no internet, give the path of the weights file instead."
        ) from error


def _from_file(source: str, target: ModelSpec) -> tuple[ModelSpec, keras.Model]:
    """Loads a weights file into the first candidate model that it fits, and returns that model with its spec.

    Keras silently skips arrays that the model does not use, so the shapes of all arrays are compared first."""
    path = user_path(source)
    if not path.is_file():
        raise InputError(f"pretrained {source}: there is no such file.")
    try:
        stored = _stored_shapes(path)
        differences = []
        for spec, model in _candidates(target, stored):
            own = _shapes_of(model)
            if own == stored:
                model.load_weights(path)
                return spec, model
            differences.append((stored - own, own - stored))
    except (ValueError, OSError, KeyError, zipfile.BadZipFile) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"pretrained {source} cannot be loaded into model {target.name}: {cause}") from error
    surplus, missing = min(differences, key=lambda it: it[0].total() + it[1].total())
    problems = [
        f"{surplus.total()} tensor(s) have no place, such as one of shape {shape}" for shape in list(surplus)[:1]
    ]
    problems += [f"{missing.total()} are missing, such as one of shape {shape}" for shape in list(missing)[:1]]
    raise InputError(f"pretrained {source} does not fit model {target.name}: {'; '.join(problems)}.")


def _candidates(target: ModelSpec, stored: _Shapes) -> Iterator[tuple[ModelSpec, keras.Model]]:
    """Yields the model with each head that the file might have, because a weights file does not describe its head.

    The file may have ImageNet's head, the table's head, a head for other classes, or no head."""
    imagenet = _with_classes(target, imagenet_synsets())
    model = build_model(imagenet)
    yield imagenet, model
    if target != imagenet:
        yield target, build_model(target)
    biases = [shape for shape in stored - _shapes_of(model) if len(shape) == 1]
    if len(biases) == 1:
        other = _with_classes(target, tuple(numbered_classes(biases[0][0])))
        yield other, build_model(other)
    if target.name in application_names():
        yield _with_classes(target, ()), application(imagenet, include_top=False)


def _with_classes(spec: ModelSpec, names: tuple[str, ...]) -> ModelSpec:
    return replace(spec, class_names=names, embedding=None, multi_label=False)


def _shapes_of(model: keras.Model) -> _Shapes:
    return Counter(tuple(weight.shape) for weight in model.weights if len(weight.shape))


def _stored_shapes(path: Path) -> _Shapes:
    """Counts the shapes of a file's weights. The optimizer's state and scalars, such as a metric's, are left out."""
    shapes: _Shapes = Counter()

    def count(name: str, entry: h5py.HLObject) -> None:
        if isinstance(entry, h5py.Dataset) and entry.shape and not re.search(_NO_WEIGHT, name):
            shapes[entry.shape] += 1

    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path)) if path.suffix == ".keras" else None
        file = stack.enter_context(archive.open("model.weights.h5")) if archive else path
        stack.enter_context(h5py.File(file, "r")).visititems(count)
    return shapes
