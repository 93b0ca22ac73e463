"""The Vision Transformer (Dosovitskiy et al. 2021), with the layer scale of DeiT III and DINOv2 as an option."""

from typing import Annotated, Literal, Self

import keras
from keras import KerasTensor, layers, ops
from pydantic import Field, model_validator

from hvdtrain.models.architecture import Architecture
from hvdtrain.models.resampling import bicubic_matrix
from hvdtrain.models.residual import PATCH_DROPOUT, classifier, dense, join, learned_vector, mlp, normal
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import walk
from hvdtrain.strategy import values as v

_CORE_SUFFIX = "_attention_core"


class ViT(Architecture):
    depth: Annotated[v.Count, Field(le=256)]
    width: v.Side
    heads: v.Count
    patch: v.Side = 16
    mlp_ratio: v.Positive = 4
    layer_scale: v.OrNothing[v.Positive] = None  # the initial value of the layer scale
    grid: Annotated[v.Count, Field(le=256)] = 14  # the side of the stored position embedding
    antialias: bool = True  # when resampling the position embedding; timm antialiases, and transformers does not
    pool: Literal["token", "token_and_mean"] = "token"
    epsilon: v.Positive = 1e-6

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is no multiple of heads {self.heads}")
        return self

    @property
    def smallest_side(self) -> int:
        return self.patch

    def build(self, spec: ModelSpec) -> keras.Model:
        images = keras.Input((None, None, 3), name="images")
        x = self._tokens(images)
        for number in range(1, self.depth + 1):
            x = self._block(x, f"block{number}", class_token_only=number == self.depth and self.pool == "token")
        x = self._norm(x, "final_norm")
        features = x[:, 0] if self.pool == "token" else ops.concatenate([x[:, 0], ops.mean(x[:, 1:], axis=1)], axis=1)
        return keras.Model(images, classifier(features, spec.classes), name=spec.name)

    def _tokens(self, images: KerasTensor) -> KerasTensor:
        """Returns the class token followed by the patch embeddings.

        The class token has no position embedding, which would only add a second learned vector to it."""
        embed = layers.Conv2D(self.width, self.patch, self.patch, kernel_initializer=normal(), name="stem_conv")
        patches = embed(images)
        x = layers.Reshape((-1, self.width), name="stem_tokens")(patches + self._positions(patches))
        x = layers.Dropout(0.0, name=PATCH_DROPOUT)(x)  # a placeholder, like `drop_path`
        token = learned_vector(ops.ones_like(x[:, :1, :1]), self.width, normal(), "stem_class_token")
        return ops.concatenate([token, x], axis=1)

    def _positions(self, patches: KerasTensor) -> KerasTensor:
        """Returns the position embedding, resampled to the grid of patches.

        The embedding is stored as the kernel of the EinsumDense layer, with shape (grid, grid, width)."""
        down, across = (
            bicubic_matrix(ops.ones_like(ops.sum(line, axis=(0, 2)), "float32"), self.grid, self.antialias)
            for line in (patches[:1, :, 0, :1], patches[:1, 0, :, :1])
        )
        rows = layers.EinsumDense(
            "ih,hwc->iwc",
            (self.grid, self.width),
            kernel_initializer=normal(),
            dtype="float32",
            name="stem_position_embedding",
        )(down)
        return ops.expand_dims(ops.cast(ops.einsum("jw,iwc->ijc", across, rows), patches.dtype), 0)

    def _block(self, x: KerasTensor, name: str, class_token_only: bool) -> KerasTensor:
        branch = self._attend(self._norm(x, f"{name}_norm1"), name)
        if class_token_only:  # the patch tokens are not used after this point
            x = x[:, :1]
            branch = branch[:, :1]
        x = join(x, dense(branch, self.width, f"{name}_projection"), self.layer_scale, f"{name}_attention")
        branch = mlp(self._norm(x, f"{name}_norm2"), round(self.mlp_ratio * self.width), name)
        return join(x, branch, self.layer_scale, f"{name}_mlp")

    def _attend(self, x: KerasTensor, name: str) -> KerasTensor:
        qkv = dense(x, 3 * self.width, f"{name}_qkv")
        by_head = layers.Reshape((-1, 3 * self.heads, self.width // self.heads), name=f"{name}_split_heads")(qkv)
        parts = list(ops.split(by_head, 3, axis=2))
        inputs = [keras.Input(it.shape[1:], dtype=it.dtype, name=role) for it, role in zip(parts, "qkv", strict=True)]
        core = keras.Model(inputs, ops.dot_product_attention(*inputs), name=name + _CORE_SUFFIX)
        return layers.Reshape((-1, self.width), name=f"{name}_join_heads")(core(parts))

    def _norm(self, x: KerasTensor, name: str) -> KerasTensor:
        return layers.LayerNormalization(epsilon=self.epsilon, name=name)(x)


def attention_cores(model: keras.Model) -> list[keras.Model]:
    """Returns the weightless attention layers, whose `call` the trainer may replace with a faster kernel.

    `call` takes the list [q, k, v], each of shape (batch, tokens, heads, head width). It returns softmax(q k /
    sqrt(head width)) v in the same shape."""
    return [it for path, it in walk(model) if isinstance(it, keras.Model) and path.endswith(_CORE_SUFFIX + "/")]
