"""Splits a model into one segment per gradient bucket, and packs each bucket's tensors into a flat vector."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.errors import InputError

_SMALLEST_SHARE = 1 / 32  # of the bucket size; a smaller bucket's allreduce costs more than its overlap saves


class Layout:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = dict(shapes)
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self.sizes)

    def split(self, flat: tf.Tensor) -> list[tf.Tensor]:
        """Splits a flat vector into its tensors.

        The gradient of this is one concatenation, so the gradient is flat too."""
        pieces = tf.split(flat, self.sizes) if self.sizes else []
        return [tf.reshape(piece, shape) for piece, shape in zip(pieces, self.shapes.values(), strict=True)]

    def pack(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(tensors[name].ravel() for name in self.shapes)], dtype=np.float32)

    def unpack(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        pieces = np.split(flat, np.cumsum(self.sizes, dtype=int))
        return {name: piece.reshape(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=False)}


def join(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.zeros(0), *(tf.reshape(tf.cast(tensor, tf.float32), [-1]) for tensor in tensors)], 0)


def cut_model(model: keras.Model, bucket_bytes: float, head: keras.Layer | None = None) -> list[keras.Model]:
    """Splits a model into a chain of segments, one for each bucket. With `head`, that layer starts the last segment.

    The backward pass ends at the input, and no computation is left to overlap with the last allreduce. So buckets are
    filled starting from the output, and get smaller towards the input."""
    graph = getattr(model, "_functional", None) or model
    nodes = [node for depth in sorted(graph._nodes_by_depth, reverse=True) for node in graph._nodes_by_depth[depth]]
    necks = _necks(nodes)
    sizes = [sum(4 * math.prod(w.shape) for w in getattr(node.operation, "trainable_weights", [])) for node in nodes]
    head_start = next((index for index, node in enumerate(nodes) if node.operation is head), None)
    if head is not None and head_start not in necks:
        raise InputError("freeze_backbone needs a functional or Sequential model whose classifier is its own layer.")

    cuts = [graph.outputs[0]]
    end = len(nodes)
    for index in sorted(necks, reverse=True):
        after = sum(sizes[index:end])
        before = sum(sizes[:index])
        is_full = after >= bucket_bytes or (after >= 3 * before and before >= bucket_bytes * _SMALLEST_SHARE)
        if index == head_start or (is_full and after and before and index < (head_start or end)):
            cuts.insert(0, necks[index])
            end = index
    if len(cuts) == 1:
        return [model]
    ends = zip([graph.inputs[0], *cuts], cuts, strict=False)
    return [keras.Model(first, last, name=f"part_{number}") for number, (first, last) in enumerate(ends)]


def _necks(nodes: list[Any]) -> dict[int, keras.KerasTensor]:
    """Returns the positions in `nodes` where the model can be split, each with the only tensor that crosses it."""
    weights = [id(weight) for node in nodes for weight in getattr(node.operation, "weights", [])]
    if len(set(weights)) < len(weights):
        return {}  # a shared weight would belong to two segments
    last_use = {id(tensor): index for index, node in enumerate(nodes) for tensor in node.input_tensors}
    necks = {}
    live: list[keras.KerasTensor] = []
    for index, node in enumerate(nodes[:-1]):
        live = [tensor for tensor in [*live, *node.outputs] if last_use.get(id(tensor), 0) > index]
        if len(live) == 1 and not node.is_input:
            necks[index + 1] = live[0]
    return necks
