"""Evaluation batches. Which images share one never depends on the number of ranks."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from hvdtrain.datasets.splits import Split
from hvdtrain.errors import InputError
from hvdtrain.input.reading import Batch, Reader, as_written, damaged_image, deliver
from hvdtrain.input.synthetic import synthetic_samples
from hvdtrain.input.views import output_sizes, show
from hvdtrain.strategy.table import Synthetic, View


@dataclass(frozen=True)
class PlannedBatch:
    indices: np.ndarray
    sample_shape: tuple[int, ...]


class EvaluationSet:
    def __init__(self, source: Split | Synthetic, view: View, batch_size: int) -> None:
        self._source, self._view = source, view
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

    def read(self, batches: Sequence[PlannedBatch], threads: int, device: str) -> Iterator[Batch]:
        if isinstance(self._source, Synthetic):
            for batch in batches:
                vectors, labels = synthetic_samples(batch.indices, self._source.features, for_training=False)
                yield Batch(*map(tf.constant, (vectors, labels, batch.indices)))
            return
        for _, same_shape in itertools.groupby(batches, key=lambda batch: batch.sample_shape):
            yield from self._read_images(self._source, list(same_shape), threads, device)

    def _read_images(self, split: Split, batches: list[PlannedBatch], threads: int, device: str) -> Iterator[Batch]:
        def read(number: int) -> list[np.ndarray]:
            indices = batches[number].indices
            return [np.array(split.read(indices), object), split.labels[indices].astype(np.int32), indices]

        reader = Reader()
        columns = [tf.TensorSpec([None], dtype) for dtype in (tf.string, tf.int32, tf.int64)]
        decode = as_written(functools.partial(_decode, self._view, batches[0].sample_shape))
        images = reader.dataset(range(len(batches)), read, columns).unbatch().map(decode, 2 * threads)
        iterator = deliver(images.batch(self.batch_size), threads, device)
        for batch in batches:
            try:
                yield Batch(*next(iterator))
            except tf.errors.OpError as error:
                raise reader.error or _find_damage(split, batch.indices) or error from None


def _find_damage(split: Split, suspects: np.ndarray) -> InputError | None:
    """The decoder does not say which image it failed on, so look."""
    for index, jpeg in zip(suspects, split.read(suspects), strict=True):
        try:
            tf.io.decode_jpeg(jpeg, channels=3)
        except tf.errors.InvalidArgumentError:
            return damaged_image(split, index)
    return None


def _decode(view: View, shape: tuple[int, ...], jpeg: tf.Tensor, *tags: tf.Tensor) -> tuple[tf.Tensor, ...]:
    image = tf.io.decode_jpeg(jpeg, channels=3, dct_method="INTEGER_ACCURATE")
    return show(view, image, (shape[0], shape[1])), *tags
