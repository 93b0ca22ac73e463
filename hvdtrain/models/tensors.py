"""Stable names for a model's tensors."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from hvdtrain.errors import InputError


def walk(layer: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """Yields each layer with its path.

    A name that Keras generated depends on what else the process has built. A layer with such a name is numbered within
    its parent instead."""
    yield prefix, layer
    seen: Counter[str] = Counter()
    for child in _children(layer):
        kind = type(child).__name__.lower().replace("_", "")
        name = child.name
        if re.sub(r"_\d+$", "", name).replace("_", "") == kind:
            name = f"{kind}.{seen[kind]}"
            seen[kind] += 1
        yield from walk(child, f"{prefix}{name}/")


def named_variables(model: keras.Model) -> dict[str, keras.Variable]:
    named: dict[str, keras.Variable] = {}
    seen: set[int] = set()
    for path, layer in walk(model):
        seen_below = {id(weight) for child in _children(layer) for weight in child.weights}
        for index, weight in enumerate(w for w in layer.weights if id(w) not in seen and id(w) not in seen_below):
            name = f"variable.{index}" if re.fullmatch(r"variable(_\d+)?", weight.name) else weight.name
            while path + name in named:
                name += f".{index}"
            named[path + name] = weight
            seen.add(id(weight))
    return named


def tensors_of(model: keras.Model) -> dict[str, np.ndarray]:
    return {name: np.asarray(variable.numpy(), np.float32) for name, variable in named_variables(model).items()}


def head_of(model: keras.Model) -> tuple[str, keras.Layer]:
    """Returns the path and the layer of the classifier, which is the last layer with weights."""
    return [(path, layer) for path, layer in walk(model) if layer.weights][-1]


def with_two_outputs(tensors: Mapping[str, np.ndarray], head_path: str) -> dict[str, np.ndarray]:
    """Turns a head's one logit z into the two logits (0, z), whose softmax is the sigmoid of z."""
    head = {name: tensor for name, tensor in tensors.items() if name.startswith(head_path)}
    return {**tensors, **{name: np.concatenate([np.zeros_like(it), it], axis=-1) for name, it in head.items()}}


def check_fit(wanted: Mapping[str, np.ndarray], offered: Mapping[str, np.ndarray], source: str) -> None:
    problems = [f"{name} is missing" for name in wanted if name not in offered]
    problems += [f"{name} has no place in the model" for name in offered if name not in wanted]
    problems += [
        f"{name} has shape {offered[name].shape}, and the model needs {tensor.shape}"
        for name, tensor in wanted.items()
        if name in offered and offered[name].shape != tensor.shape
    ]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(f"{source} does not fit the model: {'; '.join(problems[:5])}{more}.")


def assign(model: keras.Model, tensors: Mapping[str, np.ndarray], source: str) -> None:
    variables = named_variables(model)
    check_fit(variables, tensors, source)
    for name, variable in variables.items():
        variable.assign(tensors[name])


def _children(layer: keras.Layer) -> list[keras.Layer]:
    # A Sequential also tracks a functional copy of itself, which `layers` leaves out.
    return layer.layers if isinstance(layer, keras.Model) else list(layer._flatten_layers(False, False))
