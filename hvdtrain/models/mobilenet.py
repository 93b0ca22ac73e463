"""MobileNetV2 (Sandler et al. 2018)."""

from typing import Annotated

import keras
from keras import KerasTensor, layers
from pydantic import Field

from hvdtrain.models.architecture import Architecture
from hvdtrain.models.residual import classifier, join
from hvdtrain.models.spec import ModelSpec
from hvdtrain.strategy import values as v

# Each stage's expansion factor, channels, number of blocks and first stride, from table 2 of the paper.
STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


class MobileNetV2(Architecture):
    alpha: Annotated[v.Positive, Field(le=8)] = 1  # the width multiplier
    tf_padding: bool = False  # Google's weights expect a strided convolution to pad at the bottom and right only

    def build(self, spec: ModelSpec) -> keras.Model:
        images = keras.Input((None, None, 3), name="images")
        x = _relu6(self._conv_bn(images, self._channels(32), 3, 2, "stem"), "stem")
        for stage, (expansion, channels, blocks, stride) in enumerate(STAGES, 1):
            for block in range(1, blocks + 1):
                name = f"stage{stage}_block{block}"
                x = self._block(x, expansion, self._channels(channels), stride if block == 1 else 1, name)
        x = _relu6(self._conv_bn(x, max(1280, self._channels(1280)), 1, 1, "final"), "final")
        features = layers.GlobalAveragePooling2D(name="pool")(x)
        return keras.Model(images, classifier(features, spec.classes, stddev=0.01), name=spec.name)

    def _block(self, x: KerasTensor, expansion: int, channels: int, stride: int, name: str) -> KerasTensor:
        branch = x
        if expansion > 1:
            branch = _relu6(self._conv_bn(x, expansion * x.shape[-1], 1, 1, f"{name}_expand"), f"{name}_expand")
        branch = _relu6(self._conv_bn(branch, None, 3, stride, f"{name}_depthwise"), f"{name}_depthwise")
        branch = self._conv_bn(branch, channels, 1, 1, f"{name}_project")
        return join(x, branch, None, name) if stride == 1 and x.shape[-1] == channels else branch

    def _conv_bn(self, x: KerasTensor, filters: int | None, size: int, stride: int, name: str) -> KerasTensor:
        """Applies a convolution and batch norm. The convolution is depthwise if `filters` is None."""
        shared = {"strides": stride, "padding": "same", "use_bias": False, "name": f"{name}_conv"}
        if stride > 1 and not self.tf_padding:
            x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)
            shared["padding"] = "valid"
        initializer = keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
        if filters:
            x = layers.Conv2D(filters, size, kernel_initializer=initializer, **shared)(x)
        else:
            x = layers.DepthwiseConv2D(size, depthwise_initializer=initializer, **shared)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=f"{name}_bn")(x)

    def _channels(self, at_full_width: int) -> int:
        """Returns the channel count times `alpha`, rounded to a multiple of 8 but never down by more than a tenth."""
        wanted = at_full_width * self.alpha
        nearest = max(8, int(wanted + 4) // 8 * 8)
        return nearest if nearest >= 0.9 * wanted else nearest + 8


def _relu6(x: KerasTensor, name: str) -> KerasTensor:
    return layers.ReLU(6.0, name=f"{name}_relu")(x)
