"""A rank's share of every global batch, as one pipeline across all phases."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np
import tensorflow as tf

from hvdtrain.engine.batch import Batch, Hyperparameters
from hvdtrain.input.augmentation import device_effects
from hvdtrain.input.augmentation.mixing import draw_mix
from hvdtrain.input.batch_memory import BatchMemory
from hvdtrain.input.delivery import Feed, deliver, gpu_ordinal
from hvdtrain.input.loader import Loader, Task
from hvdtrain.input.randomness import Stream, key
from hvdtrain.input.resources import Resources
from hvdtrain.input.samples import Samples, draw_samples, teachers_crop
from hvdtrain.input.shared_memory import SharedFile
from hvdtrain.input.synthetic import synthetic_samples
from hvdtrain.input.workers import Workers
from hvdtrain.runs.job import Job
from hvdtrain.strategy.micro_batches import MicroBatchRange
from hvdtrain.strategy.plan import PlannedStep
from hvdtrain.strategy.table import Table

_IMAGES_A_TASK = 256  # at most; handing a task over costs the rank about 0.2 ms
_TASKS_A_WORKER = 2
_NO_CROPS = np.empty((0, 0), np.int64)
_NO_ORDERS = (np.empty(0, np.float32), np.empty(0, np.int64))
_NO_IMAGES = np.empty((0, 0, 0, 0), np.uint8)


class TrainingBatches:
    """Yields one batch per step: this rank's micro-batches, concatenated. Prefetching continues across phases."""

    def __init__(
        self,
        job: Job,
        micro_batches: Sequence[Sequence[MicroBatchRange]],
        steps: range,
        resources: Resources,
        endless: bool = False,
    ) -> None:
        self._job = job
        self._micro_batches = micro_batches
        self._resources = resources
        self._steps = itertools.cycle(steps) if endless else iter(steps)
        sizes = [
            3 * math.prod(phase.image_size) * sum(micro_batch.size for micro_batch in own)
            for phase, own in zip(job.table.phases, micro_batches, strict=True)
        ]
        in_processes = resources.in_processes and not job.table.synthetic
        file = SharedFile() if in_processes else None
        self._memory = BatchMemory(max(sizes), file, gpu_ordinal(resources.device))
        readers = [split.reader for phase in job.plan.phases if (split := job.training_split(phase))]
        loader = Loader(job.table.phases, readers, resources.host_caches, self._memory, resources.device_augments)
        self._workers = Workers(loader, resources.workers, in_processes)

        inputs = tf.float32 if job.table.synthetic else tf.uint8
        dtypes = [tf.int64, tf.float32, tf.int64]  # what the device does itself: crops, operations and erasures
        labels = tf.float32 if resources.targets else tf.int64
        dtypes += [inputs, labels, tf.int64, tf.int64, tf.float32, tf.float32, tf.int64]  # a Batch
        self._feed = Feed(self._on_host(itertools.cycle(steps) if endless else iter(steps)), dtypes)
        self._iterator = deliver(self._feed.dataset(None if endless else len(steps)), 1, resources.device)

    def __iter__(self) -> "TrainingBatches":
        return self

    def __next__(self) -> Batch:
        phase = self._job.plan.at(next(self._steps)).phase
        try:
            crops, operations, erasures, inputs, *rest = next(self._iterator)
        except tf.errors.OpError as error:
            raise self._feed.error or error from None
        if (features := self._resources.features.get(phase.index)) is not None:
            batch = Batch(inputs, *rest)
            return batch._replace(inputs=tf.gather(features, batch.indices))
        if cache := self._resources.device_caches.get(phase.index):
            inputs = cache.crop(crops, phase.settings.image_size)
        if self._resources.device_augments:
            inputs = device_effects.apply(phase.settings, inputs, operations, erasures)
        return Batch(inputs, *rest)

    def close(self) -> None:
        """Stops the pipeline's threads. Call it before the interpreter shuts down, since they call into Python."""
        self._iterator = iter(())
        self._workers.close()

    def _on_host(self, steps: Iterator[int]) -> Iterator[list[np.ndarray]]:
        resources = self._resources
        known = resources.host_slots | {phase: cache.slots for phase, cache in resources.device_caches.items()}
        slots = [known.get(phase.index) for phase in self._job.plan.phases]
        started: deque[tuple[list[np.ndarray], list[Future[None]]]] = deque()
        for at, samples in draw_samples(self._job, self._micro_batches, slots, steps):
            started.append(self._start(at, samples))
            while started and self._workers_have_enough([tasks for _, tasks in started]):
                yield _finished(*started.popleft())
        while started:
            yield _finished(*started.popleft())

    def _workers_have_enough(self, batches: list[list[Future[None]]]) -> bool:
        """Whether the oldest batch can be handed over now.

        It can if it has no tasks to wait for, or if the later batches have enough tasks to keep the workers busy."""
        oldest, *later = batches
        return not oldest or sum(len(tasks) or 1 for tasks in later) >= _TASKS_A_WORKER * self._resources.workers

    def _start(self, at: PlannedStep, samples: Samples) -> tuple[list[np.ndarray], list[Future[None]]]:
        table = self._job.table
        split = self._job.training_split(at.phase)
        crops = _NO_CROPS
        tasks: list[Future[None]] = []
        if split is None:
            assert table.synthetic
            inputs, labels = synthetic_samples(samples.indices, table.synthetic.features, for_training=True)
        elif at.phase.index in self._resources.device_caches or at.phase.index in self._resources.features:
            crops = samples.crops
            inputs = _NO_IMAGES
            labels = split.targets(samples.indices)
        else:
            inputs, tasks = self._start_loading(at, samples)
            labels = split.targets(samples.indices)
        labels = labels.astype(np.int64)
        if targets := self._resources.targets:
            kept = targets[at.phase.index, teachers_crop(table, at.phase.settings, at.epoch)]
            labels = np.array(kept[samples.indices], np.float32)
        numbers = step_inputs(table, at, self._micro_batches[at.phase.index])
        orders = _NO_ORDERS
        if self._resources.device_augments:
            orders = device_effects.orders(at.phase.settings, samples.effects)
        return [crops, *orders, inputs, labels, samples.indices, *numbers], tasks

    def _start_loading(self, at: PlannedStep, samples: Samples) -> tuple[np.ndarray, list[Future[None]]]:
        count = len(samples.indices)
        buffer, images = self._memory.lend((count, *at.phase.settings.image_size, 3))
        rows = math.ceil(count / math.ceil(count / _IMAGES_A_TASK))
        tasks = [
            Task(at.phase.index, buffer, first, *(column[first : first + rows] for column in samples[1:]))
            for first in range(0, count, rows)
        ]
        return images, [self._workers.submit(task) for task in tasks]


def step_inputs(table: Table, at: PlannedStep, micro_batches: Sequence[MicroBatchRange]) -> list[np.ndarray]:
    """Returns the `seeds`, `mixes`, `hyperparameters` and `rows` of a batch."""
    phase = at.phase.settings
    seeds = [key(table.seed, Stream.MODEL, at.step, it.offset) >> np.uint64(33) for it in micro_batches]
    mixes = [draw_mix(phase, key(table.seed, Stream.MIX, at.step, it.offset)) for it in micro_batches]
    hyperparameters = Hyperparameters(
        learning_rate=at.lr,
        momentum=at.momentum,
        weight_decay=table.weight_decay if phase.weight_decay is None else phase.weight_decay,
        label_smoothing=table.label_smoothing,
        drop_path=phase.drop_path,
        dropout=phase.dropout,
        slice_size=phase.batch_size,
    )
    rows = [row for it in micro_batches for row in np.resize(it.rows, it.cut_from)]
    return [
        np.array(seeds, np.int64),
        np.array(mixes, np.float32),
        np.array(hyperparameters, np.float32),
        np.array(rows, np.int64),
    ]


def _finished(arrays: list[np.ndarray], tasks: list[Future[None]]) -> list[np.ndarray]:
    for task in tasks:
        task.result()
    return arrays
