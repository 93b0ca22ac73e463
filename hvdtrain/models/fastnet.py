"""A shallow, wide network that learns in few epochs, after the design of Jordan 2024 (arXiv 2404.00498)."""

from typing import Annotated

import keras
import numpy as np
from keras import KerasTensor, layers
from pydantic import Field

from hvdtrain.models.architecture import Architecture
from hvdtrain.models.residual import classifier, drop_path
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.whitening import WINDOW, whitening_stem
from hvdtrain.strategy import values as v


class FastNet(Architecture):
    """A frozen whitening convolution, then stages of plain convolutions. Each of them halves the height and width."""

    widths: Annotated[tuple[v.Side, ...], Field(min_length=1, max_length=8)] = (64, 256, 256)
    depth: Annotated[v.Count, Field(le=64)] = 2  # the convolutions in a stage

    @property
    def smallest_side(self) -> int:
        return WINDOW

    def build(self, spec: ModelSpec) -> keras.Model:
        images = keras.Input((None, None, 3), name="images")
        x = whitening_stem(images, stride=2)
        for stage, width in enumerate(self.widths, 1):
            name = f"stage{stage}_block1"
            x = layers.MaxPooling2D(2, padding="same", name=f"{name}_pool")(_identity_conv(x, width, name))
            x = shortcut = _norm_and_relu(x, name)
            for block in range(2, self.depth + 1):
                name = f"stage{stage}_block{block}"
                x = _norm_and_relu(_identity_conv(x, width, name), name)
                if block % 2:  # each complete pair of further convolutions is a residual branch
                    x = shortcut = layers.Add(name=f"{name}_add")([drop_path(x, name), shortcut])
        # The maximum finds an object anywhere, and the mean gives every position a gradient.
        pooled = [layers.GlobalMaxPooling2D(name="max_pool")(x), layers.GlobalAveragePooling2D(name="mean_pool")(x)]
        x = layers.Add(name="pool")(pooled)
        # Smaller features let the head share the high learning rate of the other layers.
        x = layers.Rescaling(1.4 * x.shape[-1] ** -0.5, name="final_scale")(x)
        return keras.Model(images, classifier(x, spec.classes), name=spec.name)


def _identity_conv(x: KerasTensor, filters: int, name: str) -> KerasTensor:
    """Adds a 3x3 convolution whose first filters start by passing their input on unchanged."""
    initializer = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
    conv = layers.Conv2D(filters, 3, 1, "same", use_bias=False, kernel_initializer=initializer, name=f"{name}_conv")
    outputs = conv(x)
    (kernel,) = conv.get_weights()
    passed = min(kernel.shape[2:])
    kernel[..., :passed] = 0
    kernel[1, 1, :passed, :passed] = np.eye(passed)
    conv.set_weights([kernel])
    return outputs


def _norm_and_relu(x: KerasTensor, name: str) -> KerasTensor:
    """The norm has no scale, which the next convolution would only duplicate."""
    x = layers.BatchNormalization(momentum=0.6, epsilon=1e-4, scale=False, name=f"{name}_bn")(x)
    return layers.ReLU(name=f"{name}_relu")(x)
