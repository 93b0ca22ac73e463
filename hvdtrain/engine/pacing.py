"""Keeps the host one step ahead of the device: far enough that a GPU never idles, and no further."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import tensorflow as tf

StepMetrics = dict[str, float]


class Pacer:
    """Fetches each step's metrics in another thread, and hands them over once the next step has been queued."""

    def __init__(self, metric_names: Sequence[str]) -> None:
        self._names = metric_names
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._latest: Future[StepMetrics] | None = None

    def follow(self, result: tf.Tensor) -> StepMetrics | None:
        """Starts to fetch a step's result, and returns the metrics of the step before."""
        previous = self._latest
        self._latest = self._thread.submit(self._fetch, result)
        return previous.result() if previous else None

    def catch_up(self) -> StepMetrics:
        """Returns the metrics of the latest step. This waits for the device, which is then idle."""
        assert self._latest is not None
        return self._latest.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _fetch(self, result: tf.Tensor) -> StepMetrics:
        return dict(zip(self._names, _copy_to_host(result).numpy().tolist(), strict=True))


@tf.function(input_signature=[tf.TensorSpec([None])], autograph=False)
def _copy_to_host(result: tf.Tensor) -> tf.Tensor:
    """Waits only for the work queued before it. `.numpy()` on a GPU's tensor would wait for the next step too."""
    with tf.device("/CPU:0"):
        return tf.identity(result)
