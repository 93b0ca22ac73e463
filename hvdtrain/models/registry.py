"""Builds the Keras model that a table's `model` names. Every model returns logits."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import keras

from hvdtrain.datasets.labels import numbered_classes
from hvdtrain.errors import InputError
from hvdtrain.models.applications import application
from hvdtrain.models.architecture import Architecture
from hvdtrain.models.convnext import ConvNeXt
from hvdtrain.models.fastnet import FastNet
from hvdtrain.models.mlp import mlp
from hvdtrain.models.mobilenet import MobileNetV2
from hvdtrain.models.residual import HEAD_DROPOUT
from hvdtrain.models.resnet import RESNETS
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import head_of, walk
from hvdtrain.models.users_model import users_model
from hvdtrain.models.vit import ViT
from hvdtrain.strategy.model_names import PRESETS, canonical_name
from hvdtrain.strategy.table import Table

_FAMILIES: dict[str, type[Architecture]] = {
    "vit": ViT,
    "convnext": ConvNeXt,
    "mobilenet": MobileNetV2,
    "fastnet": FastNet,
}
ARCHITECTURES = {name: _FAMILIES[name.partition("_")[0]](**options) for name, options in PRESETS.items()}
MODELS: dict[str, Callable[[ModelSpec], keras.Model]] = {**RESNETS, **ARCHITECTURES, "mlp": mlp}

_POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


def build_model(
    spec: ModelSpec, precision: str = "fp32", seed: int | None = None, table: Table | None = None
) -> keras.Model:
    """Builds the model and checks its input and output.

    Pass `table` for a new run, to check that a user's model does not ask for a different loss than the table."""
    spec = replace(spec, name=canonical_name(spec.name))
    if spec.projection:
        spec = replace(spec, class_names=tuple(numbered_classes(spec.projection)))
    if spec.blur_pool and spec.name not in RESNETS:
        raise InputError(f"blur_pool applies to hvdtrain's own ResNets, not to {spec.name}.")
    if spec.options and spec.name == "mlp":
        raise InputError(f"model {spec.name} takes no model_options.")
    # Seeding is optional because it also clears TensorFlow's kernel cache, which a running step may be using.
    if seed is not None:
        keras.utils.set_random_seed(seed % 2**32)
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(_POLICIES[precision])
    try:
        model = users_model(spec, table) if ":" in spec.name else MODELS.get(spec.name, application)(spec)
        _check_input(model, spec)
        _check_output(model, spec)
        if spec.embedding:
            model = _with_embedding(model, spec)
    finally:
        keras.config.set_dtype_policy(previous_policy)
    for _, layer in walk(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = layer.momentum if spec.bn_momentum is None else spec.bn_momentum
            layer.epsilon = spec.bn_epsilon or layer.epsilon
    return model


def check_image_sizes(spec: ModelSpec, sizes: Iterable[tuple[int, int]]) -> None:
    if isinstance(architecture := MODELS.get(spec.name), Architecture):
        side = architecture.for_spec(spec).smallest_side
        if (smallest := min(map(min, sizes))) < side:
            raise InputError(f"model {spec.name} needs an image_size of at least {side}, and is given {smallest}.")


def features_of(model: keras.Model) -> keras.KerasTensor | None:
    """Returns the classifier's input as a feature vector, or None if the model does not expose it."""
    _, head = head_of(model)
    if head not in model.layers or not getattr(model, "inputs", None):
        return None
    features = head._inbound_nodes[-1].input_tensors[0]
    if (source := features._keras_history.operation).name == HEAD_DROPOUT:
        features = source.input
    if len(features.shape) == 2:
        return features
    return keras.layers.GlobalAveragePooling2D(name="pooled_features")(features)


def feature_model(model: keras.Model, spec: ModelSpec) -> keras.Model | None:
    """Returns the model up to its features, or None if it does not expose them."""
    if not (spec.classes or spec.projection):
        return model
    features = features_of(model)
    return None if features is None else keras.Model(model.inputs[0], features)


def _with_embedding(model: keras.Model, spec: ModelSpec) -> keras.Model:
    if (features := features_of(model)) is None:
        raise InputError(f"embedding needs the classifier to be a layer of the model itself; {spec.name} nests it.")
    embedding = keras.layers.Dense(spec.embedding, name="embedding")(features)
    embedding = keras.layers.Dropout(0.0, name=HEAD_DROPOUT)(embedding)
    logits = keras.layers.Dense(spec.classes, name=head_of(model)[1].name)(embedding)
    return keras.Model(model.inputs[0], logits, name=model.name)


def _check_input(model: keras.Model, spec: ModelSpec) -> None:
    taken = tuple(model.inputs[0].shape[1:])
    fits = len(taken) == len(spec.input_shape) and all(
        side in (None, given) for side, given in zip(taken, spec.input_shape, strict=True)
    )
    if len(model.inputs) > 1 or not fits:
        given = "several image sizes" if None in spec.input_shape else f"samples of shape {spec.input_shape}"
        raise InputError(
            f"model {spec.name} has the fixed input shape {taken}, and the table has {given}. Give every phase and "
            "eval that image_size, or build the model on keras.Input((None, None, 3)) with global pooling."
        )


def _check_output(model: keras.Model, spec: ModelSpec) -> None:
    shapes = [tuple(output.shape[1:]) for output in model.outputs]
    if spec.classes and shapes != [(spec.classes,)] and (shapes, spec.classes) != ([(1,)], 2):
        raise InputError(f"model {spec.name} has outputs of shape {shapes}, and the data has {spec.classes} classes.")
    last = list(walk(model))[-1][1]
    squashes = getattr(last, "activation", None) in (keras.activations.softmax, keras.activations.sigmoid)
    if squashes or isinstance(last, keras.layers.Softmax):
        raise InputError(f"model {spec.name} ends in a softmax or sigmoid. Remove it: the loss takes logits.")
    if not model.trainable_weights:
        raise InputError(f"model {spec.name} has no trainable weights.")
    if any(weight.constraint for weight in model.weights):
        raise InputError(f"model {spec.name} has weight constraints, which the trainer does not apply. Remove them.")
