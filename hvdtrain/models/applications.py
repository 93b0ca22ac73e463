"""Builds the models of `keras.applications`, and finds their input size and normalisation."""

import inspect
import sys
from typing import Any

import keras
import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.models.spec import ModelSpec, Normalisation

# These models need a fixed image size: VGG flattens its last feature map, and NASNet connects its cells by comparing
# the sizes of feature maps.
_FIXED_SIZE_FAMILIES = ("VGG", "NASNet")
# The image size that each model's ImageNet weights were trained at, where it is not 224.
_SIDES = {
    **dict.fromkeys(("InceptionV3", "InceptionResNetV2", "Xception"), 299),
    **{f"EfficientNetB{number}": side for number, side in enumerate((240, 260, 300, 380, 456, 528, 600), 1)},
    **{f"EfficientNetV2{size}": side for size, side in {"B1": 240, "B2": 260, "B3": 300, "S": 384}.items()},
    **dict.fromkeys(("EfficientNetV2M", "EfficientNetV2L"), 480),
    "NASNetLarge": 331,
}


def is_of_fixed_size(name: str) -> bool:
    return name.startswith(_FIXED_SIZE_FAMILIES)


def application_side(name: str) -> int:
    return _SIDES.get(name, 224)


def application_names() -> list[str]:
    return [name for name, value in vars(keras.applications).items() if inspect.isfunction(value)]


def application(spec: ModelSpec, **changes: Any) -> keras.Model:
    is_fixed = is_of_fixed_size(spec.name)
    if is_fixed and None in spec.input_shape:
        raise InputError(
            f"model {spec.name} takes one fixed image size, and the table has several. "
            "Give every phase and eval the same image_size, or choose another model."
        )
    if serialised := [key for key, value in spec.options.items() if isinstance(value, dict)]:
        # Keras would import and call the object that a mapping describes. That is unsafe, because the options may come
        # from a downloaded run.
        raise InputError(f"model {spec.name}: model_options.{serialised[0]} is a mapping. Give a name or a number.")
    images = keras.Input(spec.input_shape if is_fixed else (None, None, 3), name="images")
    arguments = {"weights": None, "classes": spec.classes, "classifier_activation": None} | spec.options | changes
    try:
        return getattr(keras.applications, spec.name)(input_tensor=images, **arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"model {spec.name} cannot be built: {error}") from error


def application_normalisation(name: str) -> Normalisation:
    """Returns the mean, standard deviation and channel order that the model's `preprocess_input` applies.

    Every family's `preprocess_input` is affine, so its outputs for black and the three primary colours determine it."""
    preprocess = sys.modules[getattr(keras.applications, name).__module__].preprocess_input
    pixels = np.vstack([np.zeros(3), 255 * np.eye(3)]).astype(np.float32)
    outputs = np.asarray(preprocess(pixels.reshape(4, 1, 1, 3)), dtype=float).reshape(4, 3)
    bgr = bool(outputs[1, 0] == outputs[0, 0])
    black, *primaries = outputs[:, ::-1] if bgr else outputs
    std = 255 / np.diag(primaries - black)
    return Normalisation(tuple((0 - black * std).round(3).tolist()), tuple(std.round(3).tolist()), bgr)
