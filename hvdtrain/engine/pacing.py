"""Keeps the host one step ahead of the device: far enough that a GPU never idles, and no further."""

from concurrent.futures import Future, ThreadPoolExecutor

import tensorflow as tf

from hvdtrain.engine.update import Reading


class Pacer:
    """Fetches each step's metrics in another thread, and hands them over once the next step has been queued."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "readings")
        self._latest: Future[Reading] | None = None

    def follow(self, result: tf.Tensor) -> Reading | None:
        """Starts to fetch `result`, and returns the reading of the step before."""
        previous = self._latest
        self._latest = self._thread.submit(lambda: Reading.of(_copy_to_host(result)))
        return previous.result() if previous else None

    def catch_up(self) -> Reading:
        """Waits for the latest step, and so lets the device run dry."""
        assert self._latest is not None
        return self._latest.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)


@tf.function(input_signature=[tf.TensorSpec([None])], autograph=False)
def _copy_to_host(result: tf.Tensor) -> tf.Tensor:
    """Waits only for the work queued before it. `.numpy()` on a GPU's tensor would wait for the next step too."""
    with tf.device("/CPU:0"):
        return tf.identity(result)
