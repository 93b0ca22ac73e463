"""Parts that our architectures share, made of stock layers only."""

import keras
from keras import KerasTensor, layers, ops

DROP_PATH_SUFFIX = "_drop_path"
LAYER_SCALE_SUFFIX = "_layer_scale"
HEAD_DROPOUT = "head_dropout"
_STDDEV = 0.02


def drop_path(branch: KerasTensor, name: str) -> KerasTensor:
    """Does nothing by itself. The trainer gives it each phase's rate."""
    return layers.Dropout(0.0, name=name + DROP_PATH_SUFFIX)(branch)


def classifier(features: KerasTensor, classes: int, stddev: float = _STDDEV) -> KerasTensor:
    """Weights that come without a head have no classes, and give their features."""
    if not classes:
        return features
    head = layers.Dense(classes, kernel_initializer=normal(stddev), name="head")
    return head(layers.Dropout(0.0, name=HEAD_DROPOUT)(features))


def learned_vector(ones: KerasTensor, width: int, initializer: keras.Initializer, name: str) -> KerasTensor:
    """Keras has no layer that is only a weight, but a Dense layer on a 1 is one."""
    return layers.Dense(width, use_bias=False, kernel_initializer=initializer, name=name)(ones)


def join(x: KerasTensor, branch: KerasTensor, layer_scale: float | None, name: str) -> KerasTensor:
    """`layer_scale` is the first value of a learned factor for each channel (Touvron et al. 2021)."""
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
    """timm's "truncated" normal is cut at 2, a hundred deviations out. Each use needs its own, for its own seed."""
    return keras.initializers.RandomNormal(stddev=stddev)
