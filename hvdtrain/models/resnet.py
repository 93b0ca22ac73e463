"""ResNet v1.5, which has the stride on the 3x3 convolution. It pads as PyTorch does, so that PyTorch's weights fit."""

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

BLUR_SUFFIX = "_blur"


class ResNet(Architecture):
    blocks: Annotated[tuple[Annotated[v.Count, Field(le=64)], ...], Field(min_length=1, max_length=5)]
    bottleneck: bool = False
    width: v.Side = 64
    small_images: bool = False  # a 3x3 stem that does not downsample
    whitening: bool = False  # a frozen whitening convolution and a 3x3 one, in place of the usual stem
    zero_init_residual: bool = True  # each block starts by passing its input on (Goyal et al. 2017)

    @property
    def smallest_side(self) -> int:
        return WINDOW if self.whitening else 1

    def build(self, spec: ModelSpec) -> keras.Model:
        images = keras.Input((None, None, 3), name="images")
        x = self._stem(images, spec.blur_pool)
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                x = self._block(x, self.width * 2**stage, stride, spec.blur_pool, f"stage{stage + 1}_block{block + 1}")
        x = layers.GlobalAveragePooling2D(name="pool")(x)
        return keras.Model(images, classifier(x, spec.classes, stddev=0.01), name=spec.name)

    def _stem(self, x: KerasTensor, blur: bool) -> KerasTensor:
        stride = 1 if self.small_images else 2
        size = 3 if self.small_images or self.whitening else 7
        x = whitening_stem(x, stride) if self.whitening else x
        x = layers.ReLU(name="stem_relu")(_batch_norm(_conv(x, self.width, size, stride, "stem_conv"), "stem_bn"))
        if self.small_images or self.whitening:
            return x
        x = layers.ZeroPadding2D(1, name="stem_pool_pad")(x)  # after ReLU, zeros never change a maximum
        x = layers.MaxPooling2D(3, 1 if blur else 2, name="stem_pool")(x)
        return _blur_pool(x, "stem_pool") if blur else x

    def _block(self, x: KerasTensor, width: int, stride: int, blur: bool, name: str) -> KerasTensor:
        convs = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        blur = blur and stride > 1
        shortcut = _blur_pool(x, f"{name}_shortcut") if blur else x
        channels = convs[-1][0]
        if stride > 1 or x.shape[-1] != channels:
            shortcut = _conv(shortcut, channels, 1, 1 if blur else stride, f"{name}_shortcut_conv")
            shortcut = _batch_norm(shortcut, f"{name}_shortcut_bn")
        for number, (filters, size, step) in enumerate(convs, 1):
            is_last = number == len(convs)
            x = _conv(x, filters, size, 1 if blur else step, f"{name}_conv{number}")
            x = _batch_norm(x, f"{name}_bn{number}", gamma="zeros" if is_last and self.zero_init_residual else "ones")
            if is_last:
                x = layers.Add(name=f"{name}_add")([drop_path(x, name), shortcut])
            x = layers.ReLU(name=f"{name}_relu{number}")(x)
            if blur and step > 1:
                x = _blur_pool(x, f"{name}_conv{number}")
        return x


RESNETS = {
    "resnet8": ResNet(blocks=(1, 1, 1), width=16, small_images=True),
    "resnet20": ResNet(blocks=(3, 3, 3), width=16, small_images=True),
    "resnet18": ResNet(blocks=(2, 2, 2, 2)),
    "resnet18_cifar": ResNet(blocks=(2, 2, 2, 2), small_images=True),
    "resnet34": ResNet(blocks=(3, 4, 6, 3)),
    "resnet50": ResNet(blocks=(3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNet(blocks=(3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNet(blocks=(3, 8, 36, 3), bottleneck=True),
}


def _conv(x: KerasTensor, filters: int, size: int, stride: int, name: str) -> KerasTensor:
    if stride > 1 and size > 1:
        x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)  # a strided "same" would pad one side only
    initializer = keras.initializers.VarianceScaling(1.0, "fan_in", "truncated_normal")
    padding = "same" if stride == 1 else "valid"
    return layers.Conv2D(filters, size, stride, padding, use_bias=False, kernel_initializer=initializer, name=name)(x)


def _batch_norm(x: KerasTensor, name: str, gamma: str = "ones") -> KerasTensor:
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-4, gamma_initializer=gamma, name=name)(x)


def _blur_pool(x: KerasTensor, name: str) -> KerasTensor:
    """Applies a binomial low-pass filter and halves the height and width (Zhang 2019)."""
    blur = layers.DepthwiseConv2D(3, 2, use_bias=False, trainable=False, name=name + BLUR_SUFFIX)
    blurred = blur(layers.ZeroPadding2D(1, name=f"{name}_blur_pad")(x))
    blur.set_weights([np.broadcast_to(np.outer([1, 2, 1], [1, 2, 1])[..., None, None] / 16, blur.kernel.shape)])
    return blurred
