"""What the training and evaluation pipelines share: Python inside tf.data, and delivery to the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.datasets.splits import Split
from hvdtrain.errors import InputError

_PARALLEL_READS = 4  # hides the latency of network disks


class Batch(NamedTuple):
    inputs: tf.Tensor  # uint8 images, or float32 vectors
    labels: tf.Tensor
    indices: tf.Tensor  # the samples' positions in their split


class Reader:
    """Runs Python inside tf.data, and keeps its errors from being wrapped in TensorFlow's."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    def dataset(
        self, numbers: range, read: Callable[[int], Sequence[np.ndarray]], columns: Sequence[tf.TensorSpec]
    ) -> tf.data.Dataset:
        def guarded(number: np.int64) -> Sequence[np.ndarray]:
            try:
                return read(int(number))
            except Exception as error:
                self.error = self.error or error
                raise

        def read_in_graph(number: tf.Tensor) -> tuple[tf.Tensor, ...]:
            values = tf.numpy_function(guarded, [number], [column.dtype for column in columns], stateful=False)
            return tuple(tf.ensure_shape(value, column.shape) for value, column in zip(values, columns, strict=True))

        steps = tf.data.Dataset.range(numbers.start, numbers.stop)
        return steps.map(as_written(read_in_graph), num_parallel_calls=_PARALLEL_READS)


def damaged_image(split: Split, index: int) -> InputError:
    return InputError(
        f"{split.locate(index)}: the image is damaged and cannot be decoded. "
        "`hvdtrain prepare` makes a copy of the set without such images."
    )


def as_written(function: Callable[..., object]) -> Callable[..., object]:
    """Spares tf.data the time that AutoGraph takes to rewrite a function with no Python control flow."""
    return tf.autograph.experimental.do_not_convert(function)


def deliver(dataset: tf.data.Dataset, threads: int, device: str) -> tf.data.Iterator:
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.enabled = False  # it grows buffers to half the host's memory in every rank
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    dataset = dataset.prefetch(2).with_options(options)
    if "GPU" in device:
        dataset = dataset.apply(tf.data.experimental.prefetch_to_device(device, 1))
    return iter(dataset)
