"""A rank's share of every global batch, as one pipeline across all phases."""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtrain.datasets.splits import Split
from hvdtrain.input import crops
from hvdtrain.input.effects import apply_effects, effect_draws
from hvdtrain.input.randomness import Stream, key, shuffled, uniforms
from hvdtrain.input.reading import Batch, Reader, as_written, byte_strings, deliver
from hvdtrain.input.synthetic import synthetic_samples
from hvdtrain.runs.job import Job
from hvdtrain.strategy.pieces import Piece
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.strategy.table import Phase


class TrainingBatches:
    """Yields this rank's pieces of each step, end to end. Prefetching runs on into the next phase."""

    def __init__(
        self,
        job: Job,
        pieces: Sequence[Sequence[Piece]],
        steps: range,
        threads: int,
        device: str = "/CPU:0",
        endless: bool = False,
    ) -> None:
        self._job, self._threads, self._next_step = job, threads, steps.start
        self._offsets = [np.concatenate([np.arange(p.offset, p.offset + p.size) for p in own]) for own in pieces]
        self._reader = Reader()
        datasets = [
            self._dataset(phase, shared)
            for phase in job.plan.phases
            if (shared := range(max(phase.start_step, steps.start), min(phase.end_step, steps.stop)))
        ]
        whole = functools.reduce(tf.data.Dataset.concatenate, datasets)
        self._iterator = deliver(whole.repeat() if endless else whole, threads, device)

    def __next__(self) -> Batch:
        try:
            batch = Batch(*next(self._iterator))
        except tf.errors.OpError as error:
            split = self._job.training_split(self._job.plan.at(self._next_step).phase)
            raise self._reader.explain(error, split, self._samples(self._next_step)[1]) from None
        self._next_step += 1
        return batch

    def close(self) -> None:
        """Stops the pipeline's threads while Python is still there for them to call."""
        self._iterator = iter(())

    def _samples(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        at = self._job.plan.at(step)
        positions = at.position + self._offsets[at.phase.index]
        return positions, shuffled(self._job.table.seed, at.epoch, positions, at.phase.images)

    def _dataset(self, phase: PlannedPhase, steps: range) -> tf.data.Dataset:
        split, count = self._job.training_split(phase), len(self._offsets[phase.index])
        tags = [tf.TensorSpec([count], tf.int32), tf.TensorSpec([count], tf.int64)]
        if split is None:
            return self._reader.dataset(steps, self._read_vectors, [tf.TensorSpec([count, None]), *tags])
        columns = [
            tf.TensorSpec([count], tf.string),
            tf.TensorSpec([count, 4], tf.int32),
            tf.TensorSpec([count], tf.int32),
            tf.TensorSpec([count, 3], tf.int32),
            tf.TensorSpec([count, effect_draws(phase.settings)], tf.float64),
            *tags,
        ]
        ratios = crops.JPEG_RATIOS[: crops.jpeg_shrinks(split.sizes, phase.settings.image_size).max() + 1]
        return (
            self._reader.dataset(steps, functools.partial(self._read_images, split), columns)
            .unbatch()
            .map(as_written(functools.partial(_decode, phase.settings, ratios)), num_parallel_calls=2 * self._threads)
            .batch(count, drop_remainder=True)
        )

    def _read_vectors(self, step: int) -> list[np.ndarray]:
        assert self._job.table.synthetic
        _, indices = self._samples(step)
        return [*synthetic_samples(indices, self._job.table.synthetic.features, for_training=True), indices]

    def _read_images(self, split: Split, step: int) -> list[np.ndarray]:
        at, seed = self._job.plan.at(step), self._job.table.seed
        settings = at.phase.settings
        positions, indices = self._samples(step)
        draws = uniforms(key(seed, Stream.CROP, at.epoch), positions, crops.CROP_DRAWS)
        windows = crops.random_windows(split.sizes[indices], settings, draws)
        shrinks = crops.jpeg_shrinks(windows[:, 2:], settings.image_size)
        # Reversing the middle of three axes is TensorFlow's only quick flip. In the second shape it is one memcpy.
        flipping, copying = np.array([[*settings.image_size, 3], [1, 1, -1]], np.int32)
        flip_shapes = np.where(crops.random_flips(settings, draws)[:, None], flipping, copying)
        return [
            byte_strings(split.read(indices)),
            windows >> shrinks[:, None],
            shrinks,
            flip_shapes,
            uniforms(key(seed, Stream.EFFECTS, at.epoch), positions, effect_draws(settings)),
            split.labels[indices].astype(np.int32),
            indices,
        ]


def _decode(
    phase: Phase,
    ratios: Sequence[int],
    jpeg: tf.Tensor,
    window: tf.Tensor,
    shrink: tf.Tensor,
    flip_shape: tf.Tensor,
    draws: tf.Tensor,
    *tags: tf.Tensor,
) -> tuple[tf.Tensor, ...]:
    """Decodes only the window, and at a fraction of its size where that leaves enough pixels."""
    decoders = [
        functools.partial(tf.io.decode_and_crop_jpeg, jpeg, window, 3, ratio, dct_method="INTEGER_FAST")
        for ratio in ratios
    ]
    crop = tf.switch_case(shrink, decoders) if len(decoders) > 1 else decoders[0]()
    resized = tf.raw_ops.ResizeBilinear(images=tf.expand_dims(crop, 0), size=phase.image_size, half_pixel_centers=True)
    flipped = tf.reverse(tf.reshape(tf.cast(resized + 0.5, tf.uint8), flip_shape), [1])
    image = tf.reshape(flipped, (*phase.image_size, 3))
    if effect_draws(phase):
        image = tf.numpy_function(functools.partial(apply_effects, phase), [image, draws], tf.uint8, stateful=False)
    image.set_shape((*phase.image_size, 3))
    return image, *tags
