"""Builds and checks the model that a user's `module:function` returns."""

import inspect
from contextlib import suppress
from types import MethodType

import keras
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import walk
from hvdtrain.strategy import user_code
from hvdtrain.strategy.table import Table


def users_model(spec: ModelSpec, table: Table | None) -> keras.Model:
    model = _call_function(spec)
    _allow_python_control_flow(model)
    functional = model
    if not getattr(model, "inputs", None):
        inputs = keras.Input(spec.input_shape, name="inputs")
        functional = keras.Model(inputs, model(inputs), name="model")
    if table:
        _check_loss(model, spec, table, has_one_logit=functional.outputs[0].shape[-1] == 1)
    return functional


def _call_function(spec: ModelSpec) -> keras.Model:
    function = user_code.load(spec.name, "model")
    try:
        inspect.signature(function).bind(spec.classes, **spec.options)
    except (TypeError, ValueError) as error:
        raise InputError(f"model {spec.name}: {error}. It should be a function(classes, **model_options).") from error
    model = function(spec.classes, **spec.options)
    if not isinstance(model, keras.Model):
        raise InputError(f"model {spec.name} returned a {type(model).__name__}, not a keras.Model.")
    return model


def _allow_python_control_flow(model: keras.Model) -> None:
    """Applies AutoGraph to the user's layers, so that they can branch on tensors as they can under Keras's `fit`.

    AutoGraph is slow, so stock Keras layers are not converted."""
    for _, layer in walk(model):
        call = type(layer).call
        if not call.__module__.startswith("keras."):
            with suppress(Exception):  # if the source is unavailable, the layer runs unconverted
                layer.call = MethodType(tf.autograph.to_graph(call), layer)


def _check_loss(model: keras.Model, spec: ModelSpec, table: Table, has_one_logit: bool) -> None:
    """Raises InputError if the model asks for a different loss than the table's, which the trainer always uses."""
    for method in ("compute_loss", "train_step"):
        if not getattr(type(model), method).__module__.startswith("keras."):
            raise InputError(
                f"model {spec.name} has a {method} of its own, which the trainer does not call: the table gives the "
                "loss and the optimizer. Remove it; a layer can add a term with add_loss."
            )
    if not model.compiled or model.loss is None:
        return
    kinds = ["categorical_crossentropy", "sparse_categorical_crossentropy"]
    if table.task or table.loss not in ("softmax", "bce", "bce_sum"):
        kinds = []
    elif spec.multi_label or table.loss != "softmax" or has_one_logit:
        kinds = ["binary_crossentropy"]
    loss = keras.losses.get(model.loss) if isinstance(model.loss, str) else model.loss
    function = getattr(loss, "fn", loss)  # Keras's loss classes wrap its loss functions
    smoothing = getattr(loss, "label_smoothing", 0)
    is_tables = function in [getattr(keras.losses, kind) for kind in kinds] and smoothing in (0, table.label_smoothing)
    if not is_tables:
        name = getattr(loss, "__name__", type(loss).__name__)
        raise InputError(
            f"model {spec.name} is compiled with the loss {name}, and the trainer uses the table's. Remove the call "
            "of compile, and set the table's loss, label_smoothing and class_weights."
        )
