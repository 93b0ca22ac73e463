"""A rank's share of every global batch, as one pipeline across all phases."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from hvdtrain.datasets.images import UnreadableImage
from hvdtrain.datasets.splits import Split
from hvdtrain.input import crops
from hvdtrain.input.decoding import draw_crop
from hvdtrain.input.effects import apply_effects, effect_draws
from hvdtrain.input.randomness import Stream, key, shuffled, uniforms
from hvdtrain.input.reading import Batch, Reader, damaged_image, deliver
from hvdtrain.input.synthetic import synthetic_samples
from hvdtrain.runs.job import Job
from hvdtrain.strategy.pieces import Piece
from hvdtrain.strategy.plan import PlannedPhase

_IMAGES_A_TASK = 32
_TENSOR_ALIGNMENT = 64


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
        self._job, self._decoders = job, ThreadPoolExecutor(threads, "decode")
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
            return Batch(*next(self._iterator))
        except tf.errors.OpError as error:
            raise self._reader.error or error from None

    def close(self) -> None:
        """Stops the pipeline's threads while Python is still there for them to call."""
        self._iterator = iter(())
        self._decoders.shutdown(cancel_futures=True)

    def _samples(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        at = self._job.plan.at(step)
        positions = at.position + self._offsets[at.phase.index]
        return positions, shuffled(self._job.table.seed, at.epoch, positions, at.phase.images)

    def _dataset(self, phase: PlannedPhase, steps: range) -> tf.data.Dataset:
        split, count = self._job.training_split(phase), len(self._offsets[phase.index])
        tags = [tf.TensorSpec([count], tf.int32), tf.TensorSpec([count], tf.int64)]
        if split is None:
            return self._reader.dataset(steps, self._read_vectors, [tf.TensorSpec([count, None]), *tags])
        images = tf.TensorSpec([count, *phase.settings.image_size, 3], tf.uint8)
        return self._reader.dataset(steps, functools.partial(self._read_images, split), [images, *tags])

    def _read_vectors(self, step: int) -> list[np.ndarray]:
        assert self._job.table.synthetic
        _, indices = self._samples(step)
        return [*synthetic_samples(indices, self._job.table.synthetic.features, for_training=True), indices]

    def _read_images(self, split: Split, step: int) -> list[np.ndarray]:
        at, seed = self._job.plan.at(step), self._job.table.seed
        settings = at.phase.settings
        positions, indices = self._samples(step)
        draws = uniforms(key(seed, Stream.CROP, at.epoch), positions, crops.CROP_DRAWS)
        windows = crops.random_windows(split.sizes[indices], settings, draws).tolist()
        flips = crops.random_flips(settings, draws).tolist()
        effects = uniforms(key(seed, Stream.EFFECTS, at.epoch), positions, effect_draws(settings))
        jpegs, images = split.read(indices), _aligned_bytes((len(indices), *settings.image_size, 3))

        def decode(first: int) -> None:
            for row in range(first, min(first + _IMAGES_A_TASK, len(images))):
                try:
                    draw_crop(jpegs[row], windows[row], flips[row], images[row])
                except UnreadableImage:
                    raise damaged_image(split, indices[row]) from None
                if effects.size:
                    images[row] = apply_effects(settings, images[row], effects[row])

        list(self._decoders.map(decode, range(0, len(images), _IMAGES_A_TASK)))
        return [images, split.labels[indices].astype(np.int32), indices]


def _aligned_bytes(shape: tuple[int, ...]) -> np.ndarray:
    """TensorFlow takes such an array over. Any other it copies, while holding the GIL."""
    room = np.empty(math.prod(shape) + _TENSOR_ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _TENSOR_ALIGNMENT :][: math.prod(shape)].reshape(shape)
