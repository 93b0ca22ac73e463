"""Stochastic depth (drop-path; Huang et al. 2016) and dropout, at rates that may change from phase to phase."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import keras
import tensorflow as tf

from hvdtrain.engine.batch import Hyperparameters
from hvdtrain.errors import InputError
from hvdtrain.models.residual import DROP_PATH_SUFFIX, HEAD_DROPOUT
from hvdtrain.models.structure import drop_path_layers
from hvdtrain.models.tensors import walk


class ScheduledDropout:
    """Replaces the `call` of a model's placeholder Dropout layers, so that they use each step's rates."""

    def __init__(self) -> None:
        self._seed: tf.Tensor | None = None
        self._rates: Hyperparameters[tf.Tensor] | None = None

    def install_drop_path(self, model: keras.Model, grows_with_depth: bool) -> None:
        if not (branches := drop_path_layers(model)):
            raise InputError(
                f"drop_path needs a Dropout layer named blockN{DROP_PATH_SUFFIX} on each branch. The model has none."
            )
        for number, (layer, depth) in enumerate(branches, 1):
            layer.call = functools.partial(self._drop_path, number, depth if grows_with_depth else 1.0)

    def install_dropout(self, model: keras.Model) -> None:
        if not (heads := [layer for _, layer in walk(model) if layer.name == HEAD_DROPOUT]):
            raise InputError(
                f"dropout needs a Dropout layer named {HEAD_DROPOUT} before the classifier, and the model has none."
            )
        heads[-1].call = self._dropout

    @contextmanager
    def at(self, seed: tf.Tensor, rates: Hyperparameters[tf.Tensor]) -> Iterator[None]:
        """Sets the seed and the rates for tracing the model."""
        self._seed = seed
        self._rates = rates
        try:
            yield
        finally:
            self._seed = None
            self._rates = None

    def _drop_path(self, number: int, share: float, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not (training and share) or self._rates is None:
            return inputs
        whole_samples = [tf.shape(inputs)[0], *[1] * (inputs.shape.rank - 1)]
        return self._drop(inputs, share * self._rates.drop_path, whole_samples, number)

    def _dropout(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training or self._rates is None:
            return inputs
        return self._drop(inputs, self._rates.dropout, tf.shape(inputs), 0)

    def _drop(self, inputs: tf.Tensor, rate: tf.Tensor, shape: tf.Tensor, number: int) -> tf.Tensor:
        # Use negative numbers, because the model's own random layers use the seeds from 0 up.
        seed = tf.stack([self._seed, tf.constant(-1 - number, tf.int64)])
        is_kept = tf.random.stateless_uniform(shape, seed, alg="philox") >= rate
        return inputs * tf.cast(tf.where(is_kept, 1 / (1 - rate), 0.0), inputs.dtype)
