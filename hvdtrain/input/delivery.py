"""Carries batches from Python to the device, in the background."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

# A copy to a GPU first waits for the work that is queued there, so it has to start two steps before it is needed.
BATCHES_ON_DEVICE = 2


class Feed:
    """Runs a Python iterator inside tf.data, and keeps its errors from being wrapped in TensorFlow's."""

    def __init__(self, items: Iterator[Sequence[np.ndarray]], dtypes: Sequence[tf.DType]) -> None:
        self._items = items
        self._dtypes = dtypes
        self.error: Exception | None = None

    def dataset(self, count: int | None) -> tf.data.Dataset:
        """Returns a dataset of the first `count` items. Pass None for an iterator that never ends."""
        take = as_written(lambda _: tuple(tf.numpy_function(self._next, [], self._dtypes)))
        return tf.data.Dataset.from_tensors(0).repeat(count).map(take)

    def _next(self) -> Sequence[np.ndarray]:
        try:
            return next(self._items)
        except Exception as error:
            self.error = self.error or error
            raise


def as_written(function: Callable[..., object]) -> Callable[..., object]:
    """Turns AutoGraph off for a function without Python control flow, which saves the time of rewriting it."""
    return tf.autograph.experimental.do_not_convert(function)


def deliver(dataset: tf.data.Dataset, threads: int, device: str) -> tf.data.Iterator:
    """Returns an iterator that prefetches the dataset's batches, in order, onto `device`."""
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.enabled = False  # it grows buffers to half the host's memory in every rank
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    dataset = dataset.prefetch(2).with_options(options)
    if "GPU" in device:
        dataset = dataset.apply(tf.data.experimental.prefetch_to_device(device, BATCHES_ON_DEVICE))
    return iter(dataset)


def gpu_ordinal(device: str) -> int | None:
    """Returns the driver's number for TensorFlow's `device`, or None for a CPU."""
    return int(tf.config.get_visible_devices("GPU")[0].name.rpartition(":")[2]) if "GPU" in device else None
