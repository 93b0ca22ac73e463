"""The inputs of a training step."""

from itertools import zip_longest
from typing import Generic, NamedTuple, TypeVar

import tensorflow as tf

Number = TypeVar("Number")


class Hyperparameters(NamedTuple, Generic[Number]):
    """The settings that are inputs of the compiled step, so that they can change without compiling again."""

    learning_rate: Number
    momentum: Number
    weight_decay: Number
    label_smoothing: Number
    drop_path: Number
    dropout: Number
    slice_size: Number  # the phase's batch_size


def unpack_hyperparameters(vector: tf.Tensor) -> Hyperparameters[tf.Tensor]:
    return Hyperparameters(*tf.unstack(vector))


class Batch(NamedTuple):
    """One rank's input for one step.

    The batch holds everything that changes between steps, because any other copy to a GPU would make the host wait. No
    field is an int32, because TensorFlow would keep such a tensor on the host."""

    inputs: tf.Tensor  # uint8 images, or float32 vectors
    labels: tf.Tensor  # classes, or a teacher's features
    indices: tf.Tensor  # the samples' positions in their split
    seeds: tf.Tensor  # one for each micro-batch
    mixes: tf.Tensor  # a row of mixup and CutMix parameters for each micro-batch
    hyperparameters: tf.Tensor  # the fields of `Hyperparameters`
    rows: tf.Tensor  # the `rows` of the micro-batches that are pieces, concatenated


class MicroBatch(NamedTuple):
    """The samples that go through the model together."""

    inputs: tf.Tensor
    labels: tf.Tensor
    seed: tf.Tensor
    mix: tf.Tensor
    hyperparameters: tf.Tensor
    rows: tf.Tensor  # the samples' positions in the part that they were cut from, padded to the part's size


class Variant(NamedTuple):
    """The settings that change the step's operations or shapes, so that each value needs its own program."""

    freeze_backbone: bool = False
    patch_dropout: float = 0
    from_features: bool = False  # whether the inputs are the frozen backbone's outputs, and not images


class Share(NamedTuple):
    """How a rank computes its share of a global batch."""

    micro_batch_sizes: tuple[int, ...]
    variant: Variant = Variant()
    overlap: bool = False  # whether the allreduce starts during the backward pass
    cut_from: tuple[int, ...] = ()  # for each micro-batch, the size of the part that it is a piece of, or 0


def split_batch(share: Share, batch: Batch) -> list[MicroBatch]:
    """Splits a batch into micro-batches. It uses indexing, because `tf.split` has no GPU kernel for these dtypes."""
    micro_batches = []
    start = 0
    rows = batch.rows
    for number, (size, cut_from) in enumerate(zip_longest(share.micro_batch_sizes, share.cut_from)):
        own = slice(start, start + size)
        seed = batch.seeds[number]
        mix = batch.mixes[number]
        places = rows[:cut_from] if cut_from else tf.range(size, dtype=tf.int64)
        micro_batches.append(MicroBatch(batch.inputs[own], batch.labels[own], seed, mix, batch.hyperparameters, places))
        rows = rows[cut_from or 0 :]
        start += size
    return micro_batches
