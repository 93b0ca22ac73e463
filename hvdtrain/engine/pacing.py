"""Keeps the host exactly one step ahead of the device, which is enough to keep a GPU from idling."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import tensorflow as tf

StepMetrics = dict[str, float]


class Pacer:
    """Fetches each step's metrics in another thread, so that the host can queue the next step meanwhile."""

    def __init__(self, metric_names: Sequence[str]) -> None:
        self._names = metric_names
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._fetching: deque[Future[StepMetrics]] = deque()
        self._finished: list[StepMetrics] = []

    def add(self, result: tf.Tensor) -> None:
        self._fetching.append(self._thread.submit(self._fetch, result))

    def wait(self, leaving: int = 0) -> None:
        """Waits until the device has finished all steps but the last `leaving`."""
        while len(self._fetching) > leaving:
            self._finished.append(self._fetching.popleft().result())

    def take_finished(self) -> list[StepMetrics]:
        """Returns the metrics of the steps that have been waited for since the last call."""
        finished = self._finished
        self._finished = []
        return finished

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _fetch(self, result: tf.Tensor) -> StepMetrics:
        return dict(zip(self._names, _copy_to_host(result).numpy().tolist(), strict=True))


@tf.function(input_signature=[tf.TensorSpec([None])], autograph=False)
def _copy_to_host(result: tf.Tensor) -> tf.Tensor:
    """Copies a tensor to the host, waiting only for the work that was queued before the copy.

    Calling `.numpy()` on a GPU tensor would wait for the next step too."""
    with tf.device("/CPU:0"):
        return tf.identity(result)
