"""Dropout, stochastic depth (Huang et al. 2016) and patch dropout (Liu et al. 2023), at each phase's rates."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import keras
import tensorflow as tf

from hvdtrain.engine.batch import MicroBatch, unpack_hyperparameters
from hvdtrain.errors import InputError
from hvdtrain.models.residual import DROP_PATH_SUFFIX, HEAD_DROPOUT, PATCH_DROPOUT
from hvdtrain.models.structure import drop_path_layers
from hvdtrain.models.tensors import walk

_PATCH_STREAM = 2**20  # above the number of any drop-path layer


class ScheduledDropout:
    """Replaces the `call` of a model's placeholder Dropout layers, so that they use each step's rates."""

    def __init__(self) -> None:
        self._batch: MicroBatch | None = None
        self._patch_dropout = 0.0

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

    def install_patch_dropout(self, model: keras.Model) -> None:
        if not (found := [layer for _, layer in walk(model) if layer.name == PATCH_DROPOUT]):
            raise InputError(f"patch_dropout needs a ViT, or a Dropout layer named {PATCH_DROPOUT} on the tokens.")
        found[0].call = self._drop_patches

    @contextmanager
    def at(self, batch: MicroBatch, patch_dropout: float = 0) -> Iterator[None]:
        """Sets the micro-batch, which has the seed and the rates, for tracing the model."""
        self._batch = batch
        self._patch_dropout = patch_dropout
        try:
            yield
        finally:
            self._batch = None

    def _drop_path(self, number: int, share: float, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not (training and share) or self._batch is None:
            return inputs
        rate = share * unpack_hyperparameters(self._batch.hyperparameters).drop_path
        return _dropped(inputs, rate, _uniform(self._batch, [1] * (inputs.shape.rank - 1), number))

    def _dropout(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training or self._batch is None:
            return inputs
        rate = unpack_hyperparameters(self._batch.hyperparameters).dropout
        return _dropped(inputs, rate, _uniform(self._batch, tf.unstack(tf.shape(inputs))[1:], 0))

    def _drop_patches(self, tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Keeps a random share of each image's tokens.

        A matrix product picks them, because the gradient of a gather is a scatter, which is slow if deterministic."""
        if not (training and self._patch_dropout) or self._batch is None:
            return tokens
        count = tf.shape(tokens)[1]
        kept = tf.maximum(count * round(1000 * (1 - self._patch_dropout)) // 1000, 1)
        _, chosen = tf.math.top_k(_uniform(self._batch, [count], _PATCH_STREAM), kept)
        return tf.one_hot(chosen, count, dtype=tokens.dtype) @ tokens


def _dropped(inputs: tf.Tensor, rate: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    return inputs * tf.cast(tf.where(draws >= rate, 1 / (1 - rate), 0.0), inputs.dtype)


def _uniform(batch: MicroBatch, sample_shape: list[tf.Tensor], number: int) -> tf.Tensor:
    """Returns random numbers for each sample. A sample gets the same ones in a piece as in the whole part."""
    # Use negative numbers, because the model's own random layers use the seeds from 0 up.
    seed = tf.stack([batch.seed, tf.constant(-1 - number, tf.int64)])
    draws = tf.random.stateless_uniform([tf.size(batch.rows), *sample_shape], seed, alg="philox")
    return tf.gather(draws, batch.rows[: tf.shape(batch.inputs)[0]])
