"""Notices that a user's model function has been edited since a run began.

Its source would say too much and too little: a comment changes nothing, and a helper in another module may change all.
So the model is given fixed weights and a fixed input, and a run keeps two numbers for each layer's output."""

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.models.registry import build_model
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import named_variables, walk

Fingerprint = dict[str, Any]
_Measures = dict[str, list[float]]  # the first number of each is its size

_TOLERANCE = 1e-3  # of an output's size: far above what another CPU or library version rounds differently
_SCALE = 3  # of inputs and biases: reaches the range where activations such as ReLU and ReLU6 differ


def model_fingerprint(spec: ModelSpec, sample_shape: tuple[int, ...]) -> Fingerprint:
    """Leaves out what is not the same twice, as after a layer that draws random numbers even in evaluation."""
    with _with_fixed_weights(spec, sample_shape) as model:
        first = _measure(model, sample_shape)
        second = _measure(model, sample_shape)
    repeatable = {
        part: {key: it for key, it in values.items() if it == second[part][key] and np.isfinite(it).all()}
        for part, values in first.items()
    }
    return {"sample_shape": list(sample_shape), **repeatable}


def check_model_unchanged(spec: ModelSpec, stored: Fingerprint | None, run: object, to_train: bool = False) -> None:
    """Refuses a function that computes something else than it did. Runs of release 0.1 stored no fingerprint."""
    if stored is None:
        return
    sample_shape = tuple(stored["sample_shape"])
    with _with_fixed_weights(spec, sample_shape) as model:
        now = _measure(model, sample_shape)
    for part in ("evaluation", "training") if to_train else ("evaluation",):
        for key, was in stored[part].items():
            if key not in now[part] or not np.allclose(was, now[part][key], rtol=0, atol=_TOLERANCE * abs(was[0])):
                raise InputError(
                    f"{run}: model {spec.name} has changed since this run began, in {key}. Restore the function. To go "
                    "on with the new one, start a new run with this one as `pretrained`."
                )


@contextmanager
def _with_fixed_weights(spec: ModelSpec, sample_shape: tuple[int, ...]) -> Iterator[keras.Model]:
    """Builds the model on the CPU, since a GPU rounds products to ten bits.

    Its own weights are put back afterwards: the function may use layers that the user still holds."""
    with tf.device("/CPU:0"):
        model = build_model(replace(spec, input_shape=sample_shape))
        own = model.get_weights()
        try:
            for name, variable in named_variables(model).items():
                if keras.backend.is_float_dtype(variable.dtype):
                    variable.assign(_fixed_weight(name, tuple(variable.shape)))
            yield model
        finally:
            model.set_weights(own)


def _measure(model: keras.Model, sample_shape: tuple[int, ...]) -> dict[str, _Measures]:
    """Runs the model once, and notes what each layer with weights returns."""
    outputs: _Measures = {}

    def watched(path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def call_and_note(*args: Any, **keywords: Any) -> Any:
            result = call(*args, **keywords)
            if tf.executing_eagerly():
                outputs[f"the output of layer {path.rstrip('/')}"] = _summary(keras.tree.flatten(result)[0])
            return result

        return call_and_note

    with ExitStack() as restoring:
        for path, layer in walk(model):
            if layer.weights and not isinstance(layer, keras.Model):
                restoring.callback(setattr, layer, "call", layer.call)
                layer.call = watched(path, layer.call)
        outputs["its logits"] = _summary(model(_SCALE * _fixed_noise("input", (1, *sample_shape)), training=False))
    return {"evaluation": outputs, "training": _training_measures(model)}


def _training_measures(model: keras.Model) -> _Measures:
    """What only training would show."""

    def total(attribute: str) -> float:
        return sum(value for _, layer in walk(model) if isinstance(value := getattr(layer, attribute, 0), float))

    return {
        "its dropout rates": [total("rate")],
        "its batch norms' momentum": [total("momentum")],
        "its regularisers": [float(sum(map(np.sum, model.losses)))],
        "which weights are trainable": [len(model.trainable_weights)],
    }


def _summary(output: tf.Tensor) -> list[float]:
    """Its root mean square, and a projection of about that size which also depends on where each value is."""
    values = np.asarray(output, np.float64).ravel()
    projection = values @ _fixed_noise("projection", values.shape) / np.sqrt(values.size)
    return [float(np.sqrt(np.mean(values**2))), float(projection)]


def _fixed_weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Kernels keep their input's size, so that rounding errors do not grow. Scales and variances are near 1."""
    noise = _fixed_noise(name, shape)
    if len(shape) > 1:
        return noise / np.sqrt(np.prod(shape[:-1]))
    return _SCALE * noise if name.endswith(("bias", "beta", "mean")) else 1 + noise / 4


def _fixed_noise(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Uniform, with variance 1. NumPy promises that RandomState's numbers never change."""
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-(3**0.5), 3**0.5, shape).astype(np.float32)
