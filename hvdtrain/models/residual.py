"""Building blocks that our architectures share. They use only stock Keras layers."""

import keras
from keras import KerasTensor, layers, ops

DROP_PATH_SUFFIX = "_drop_path"
LAYER_SCALE_SUFFIX = "_layer_scale"
HEAD_DROPOUT = "head_dropout"
PATCH_DROPOUT = "stem_patch_dropout"
_STDDEV = 0.02


def drop_path(branch: KerasTensor, name: str) -> KerasTensor:
    """Adds a placeholder layer for stochastic depth. It does nothing until the trainer gives it each phase's rate."""
    return layers.Dropout(0.0, name=name + DROP_PATH_SUFFIX)(branch)


def classifier(features: KerasTensor, classes: int, stddev: float = _STDDEV) -> KerasTensor:
    """Adds dropout and the classification head.

    Pretrained weights without a head have no classes. In that case the features are returned unchanged."""
    if not classes:
        return features
    head = layers.Dense(classes, kernel_initializer=normal(stddev), name="head")
    return head(layers.Dropout(0.0, name=HEAD_DROPOUT)(features))


def learned_vector(ones: KerasTensor, width: int, initializer: keras.Initializer, name: str) -> KerasTensor:
    """Returns a trainable vector, made by applying a Dense layer to a 1. Keras has no layer that is only a weight."""
    return layers.Dense(width, use_bias=False, kernel_initializer=initializer, name=name)(ones)


def join(x: KerasTensor, branch: KerasTensor, layer_scale: float | None, name: str) -> KerasTensor:
    """Adds a residual branch to `x`, after layer scale and stochastic depth.

    `layer_scale` is the initial value of a learned factor for each channel (Touvron et al. 2021)."""
    if layer_scale:
        one = ops.ones_like(branch[(slice(1),) * branch.ndim])
        initializer = keras.initializers.Constant(layer_scale)
        branch = branch * learned_vector(one, branch.shape[-1], initializer, name + LAYER_SCALE_SUFFIX)
    return x + drop_path(branch, name)


def mlp(x: KerasTensor, hidden: int, name: str) -> KerasTensor:
    return dense(dense(x, hidden, f"{name}_mlp1", "gelu"), x.shape[-1], f"{name}_mlp2")


def dense(x: KerasTensor, units: int, name: str, activation: str | None = None) -> KerasTensor:
    return layers.Dense(units, activation, kernel_initializer=normal(), name=name)(x)


def normal(stddev: float = _STDDEV) -> keras.Initializer:
    """Returns a normal initializer. Call this once for each layer, so that each layer gets its own seed.

    This matches timm's "truncated" normal, whose cut-off at 2 is a hundred standard deviations from the mean."""
    return keras.initializers.RandomNormal(stddev=stddev)
