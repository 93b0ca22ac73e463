"""Detects that a user's model function has been edited since a run began.

Comparing source code would be unreliable: an edited comment changes nothing, while a helper in another module may
change everything. So the model is run with fixed weights on a fixed input, and the run stores two numbers for each
layer's output."""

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
_Measures = dict[str, list[float]]  # the first number of each list is the magnitude of what was measured

_TOLERANCE = 1e-3  # relative to an output's magnitude; far above rounding differences between CPUs or library versions
_SCALE = 3  # scales inputs and biases into the range where activations such as ReLU and ReLU6 differ


def model_fingerprint(spec: ModelSpec, sample_shape: tuple[int, ...]) -> Fingerprint:
    """Returns the model's fingerprint, for a run to store.

    Values that differ between two calls are left out, such as those after a layer that is random even in evaluation."""
    with _with_fixed_weights(spec, sample_shape) as model:
        first = _measure(model, sample_shape)
        second = _measure(model, sample_shape)
    repeatable = {
        part: {key: it for key, it in values.items() if it == second[part][key] and np.isfinite(it).all()}
        for part, values in first.items()
    }
    return {"sample_shape": list(sample_shape), **repeatable}


def check_model_unchanged(spec: ModelSpec, stored: Fingerprint | None, run: object, to_train: bool = False) -> None:
    """Raises InputError if the model function no longer matches the stored fingerprint.

    Runs of release 0.1 stored no fingerprint, so they are not checked."""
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
    """Yields the model with fixed weights. It is built on the CPU, because a GPU rounds products to ten bits.

    The original weights are restored afterwards, because the function may use layers that the user still holds."""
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
    """Runs the model once, and records a summary of the output of each layer that has weights."""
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
    """Returns a summary of the settings that affect only training, and so do not show in the outputs."""

    def total(attribute: str) -> float:
        return sum(value for _, layer in walk(model) if isinstance(value := getattr(layer, attribute, 0), float))

    return {
        "its dropout rates": [total("rate")],
        "its batch norms' momentum": [total("momentum")],
        "its regularisers": [float(sum(map(np.sum, model.losses)))],
        "which weights are trainable": [len(model.trainable_weights)],
    }


def _summary(output: tf.Tensor) -> list[float]:
    """Returns the output's root mean square, and a random projection that also depends on each value's position.

    The two numbers have about the same magnitude."""
    values = np.asarray(output, np.float64).ravel()
    projection = values @ _fixed_noise("projection", values.shape) / np.sqrt(values.size)
    return [float(np.sqrt(np.mean(values**2))), float(projection)]


def _fixed_weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a reproducible value for a weight.

    Kernels preserve the magnitude of their input, so that rounding errors do not grow. Scales and variances are near
    1."""
    noise = _fixed_noise(name, shape)
    if len(shape) > 1:
        return noise / np.sqrt(np.prod(shape[:-1]))
    return _SCALE * noise if name.endswith(("bias", "beta", "mean")) else 1 + noise / 4


def _fixed_noise(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns uniform noise with variance 1, seeded by `name`. NumPy guarantees that RandomState's output is stable."""
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-(3**0.5), 3**0.5, shape).astype(np.float32)
