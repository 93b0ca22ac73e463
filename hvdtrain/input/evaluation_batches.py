"""Batches for evaluation. Which images share a batch never depends on the number of ranks."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.datasets.shards.splits import Split
from hvdtrain.errors import InputError
from hvdtrain.input.delivery import Feed, as_written, deliver, gpu_ordinal
from hvdtrain.input.loader import damaged_image
from hvdtrain.input.pinning import copy_to_pages
from hvdtrain.input.synthetic import synthetic_samples
from hvdtrain.input.views import crop_and_resize, output_sizes
from hvdtrain.strategy.table import Synthetic, View


class EvaluationBatch(NamedTuple):
    inputs: tf.Tensor  # uint8 images, or float32 vectors
    labels: np.ndarray
    indices: np.ndarray  # the samples' positions in their split


@dataclass(frozen=True, eq=False)
class PlannedBatch:
    indices: np.ndarray
    sample_shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return len(self.indices) * math.prod(self.sample_shape)


class EvaluationSet:
    def __init__(self, source: Split | Synthetic, view: View, batch_size: int, cache_bytes: float = 0) -> None:
        """Plans the batches. Up to `cache_bytes` of decoded batches are kept for the next evaluation."""
        self.source = source
        self.keeps_images = cache_bytes > 0
        self.view = view
        self._room = cache_bytes
        self._kept: dict[PlannedBatch, np.ndarray] = {}
        self.batch_size = batch_size
        groups: dict[tuple[int, ...], np.ndarray]
        if isinstance(source, Synthetic):
            groups = {(source.features,): np.arange(source.validation)}
        else:
            sizes, group_of = np.unique(output_sizes(view, source.sizes), axis=0, return_inverse=True)
            groups = {(*size, 3): np.flatnonzero(group_of == group) for group, size in enumerate(sizes.tolist())}
        self.batches = [
            PlannedBatch(indices[start : start + batch_size], shape)
            for shape, indices in groups.items()
            for start in range(0, len(indices), batch_size)
        ]

    def read(self, batches: Sequence[PlannedBatch], threads: int, device: str) -> Iterator[EvaluationBatch]:
        if isinstance(self.source, Synthetic):
            for batch in batches:
                vectors, labels = synthetic_samples(batch.indices, self.source.features, for_training=False)
                yield EvaluationBatch(tf.constant(vectors), labels, batch.indices)
            return
        for (_, is_kept), alike in itertools.groupby(batches, key=lambda it: (it.sample_shape, it in self._kept)):
            group = list(alike)
            images = self._recall(group, device) if is_kept else self._decode(self.source, group, threads, device)
            for batch, inputs in zip(group, images, strict=True):
                yield EvaluationBatch(inputs, self.source.targets(batch.indices), batch.indices)

    def _recall(self, batches: list[PlannedBatch], device: str) -> Iterator[tf.Tensor]:
        feed = Feed(([self._kept[batch]] for batch in batches), [tf.uint8])
        return (images for (images,) in deliver(feed.dataset(len(batches)), 1, device))

    def _decode(self, split: Split, batches: list[PlannedBatch], threads: int, device: str) -> Iterator[tf.Tensor]:
        feed = Feed(([np.array(split.read(batch.indices), object)] for batch in batches), [tf.string])
        jpegs = feed.dataset(len(batches)).map(as_written(lambda batch: tf.ensure_shape(batch, [None]))).prefetch(1)
        decode = as_written(functools.partial(_decode, self.view, batches[0].sample_shape))
        iterator = deliver(jpegs.unbatch().map(decode, 2 * threads).batch(self.batch_size), threads, device)
        for batch in batches:
            try:
                images = next(iterator)
            except tf.errors.OpError as error:
                raise feed.error or _find_damage(split, batch.indices) or error from None
            if batch.bytes <= self._room:
                self._kept[batch] = copy_to_pages(np.asarray(images), gpu_ordinal(device))
                self._room -= batch.bytes
            yield images


def _find_damage(split: Split, suspects: np.ndarray) -> InputError | None:
    """Returns an error that names the first damaged image among `suspects`, or None if all of them decode.

    TensorFlow's error does not say which image it failed on."""
    for index, jpeg in zip(suspects, split.read(suspects), strict=True):
        try:
            tf.io.decode_jpeg(jpeg, channels=3)
        except tf.errors.InvalidArgumentError:
            return damaged_image(split.locate(index))
    return None


def _decode(view: View, shape: tuple[int, ...], jpeg: tf.Tensor) -> tf.Tensor:
    image = tf.io.decode_jpeg(jpeg, channels=3, dct_method="INTEGER_ACCURATE")
    return crop_and_resize(view, image, (shape[0], shape[1]))
