"""ConvNeXt (Liu et al. 2022)."""

from typing import Annotated, Self

import keras
from keras import KerasTensor, layers
from pydantic import Field, model_validator

from hvdtrain.models.architecture import Architecture
from hvdtrain.models.residual import classifier, join, mlp, normal
from hvdtrain.models.spec import ModelSpec
from hvdtrain.strategy import values as v

_EPSILON = 1e-6


class ConvNeXt(Architecture):
    depths: Annotated[tuple[Annotated[v.Count, Field(le=256)], ...], Field(min_length=1, max_length=8)]
    widths: tuple[v.Side, ...]
    patch: v.Side = 4
    layer_scale: v.OrNothing[v.Positive] = 1e-6  # the initial value of the layer scale
    head_epsilon: v.Positive = _EPSILON  # transformers uses a separate epsilon for the last norm

    @model_validator(mode="after")
    def _has_a_width_for_each_stage(self) -> Self:
        if len(self.depths) != len(self.widths):
            raise ValueError(f"depths has {len(self.depths)} stages, and widths has {len(self.widths)}")
        return self

    @property
    def smallest_side(self) -> int:
        return self.patch << (len(self.depths) - 1)

    def build(self, spec: ModelSpec) -> keras.Model:
        images = keras.Input((None, None, 3), name="images")
        x = _norm(_patches(images, self.widths[0], self.patch, "stem_conv"), "stem_norm")
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True), 1):
            # Downsampling is named as part of the stage's first block, as in timm's layer-wise learning rate decay.
            if stage > 1:
                name = f"stage{stage}_block1_downsample"
                x = _patches(_norm(x, f"{name}_norm"), width, 2, f"{name}_conv")
            for block in range(1, depth + 1):
                x = self._block(x, f"stage{stage}_block{block}")
        x = _norm(layers.GlobalAveragePooling2D(name="pool")(x), "head_norm", self.head_epsilon)
        return keras.Model(images, classifier(x, spec.classes), name=spec.name)

    def _block(self, x: KerasTensor, name: str) -> KerasTensor:
        branch = layers.DepthwiseConv2D(7, padding="same", depthwise_initializer=normal(), name=f"{name}_depthwise")(x)
        return join(x, mlp(_norm(branch, f"{name}_norm"), 4 * x.shape[-1], name), self.layer_scale, name)


def _patches(x: KerasTensor, width: int, side: int, name: str) -> KerasTensor:
    return layers.Conv2D(width, side, side, kernel_initializer=normal(), name=name)(x)


def _norm(x: KerasTensor, name: str, epsilon: float = _EPSILON) -> KerasTensor:
    return layers.LayerNormalization(epsilon=epsilon, name=name)(x)
