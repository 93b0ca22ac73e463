"""A tiny model for synthetic vectors: ten ReLU units and one logit."""

import keras

from hvdtrain.errors import InputError
from hvdtrain.models.spec import ModelSpec


def mlp(spec: ModelSpec) -> keras.Model:
    if spec.takes_images:
        raise InputError("model mlp takes vectors, not images. Add `synthetic: {}` to the table.")
    vectors = keras.Input(spec.input_shape, name="vectors")
    hidden = keras.layers.Dense(10, activation="relu", name="hidden")(vectors)
    return keras.Model(vectors, keras.layers.Dense(1, name="head")(hidden), name="mlp")
