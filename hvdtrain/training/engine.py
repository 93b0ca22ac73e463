"""Puts together everything that computes, and proves before step 0 that every phase fits in memory."""

import math
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.errors import InputError
from hvdtrain.input.evaluation_batches import EvaluationSet
from hvdtrain.input.reading import Batch
from hvdtrain.input.training_batches import TrainingBatches
from hvdtrain.models.spec import ModelSpec
from hvdtrain.runs.job import Job
from hvdtrain.strategy.pieces import Piece, pieces_of_rank
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.training.cpu_convolutions import install_cpu_convolutions
from hvdtrain.training.evaluation import Evaluator
from hvdtrain.training.loss_scale import LossScale
from hvdtrain.training.network import Network
from hvdtrain.training.state import State, Weights
from hvdtrain.training.step import Step, Votes


class Engine:
    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        model: keras.Model,
        spec: ModelSpec,
        tensors: Mapping[str, np.ndarray],
        splits: list[int],
        bucket_mb: float,
    ) -> None:
        table = job.table
        self.job, self.cluster, self.splits = job, cluster, splits
        self.precision = table.precision or cluster.device.default_precision
        self.xla = (cluster.device.is_gpu if table.xla is None else table.xla) and not table.sync_batch_norm
        self.scaling = LossScale.of(table, self.precision)
        if not (cluster.device.is_gpu or self.xla):
            install_cpu_convolutions(model)
        self.network = Network(
            model,
            spec,
            bucket_bytes=bucket_mb * 2**20 if cluster.size > 1 else math.inf,
            separate_head=any(phase.freeze_backbone for phase in table.phases),
            synchronise=cluster.allreduce if table.sync_batch_norm and cluster.size > 1 else None,
        )
        self.state = State(self.network, table, self.scaling, tensors)
        self.step = Step(self.network, self.state, table, self.scaling, cluster, self.xla)
        self.evaluator = self._evaluator(table.eval.batch_size)

    @property
    def weights_for_use(self) -> Weights:
        return self.state.ema or self.state.model

    def pieces(self, phase: PlannedPhase) -> list[Piece]:
        slices, split = self.job.plan.slices, self.splits[phase.index]
        return pieces_of_rank(phase.settings.batch_size, slices, split, self.cluster.rank, self.cluster.size)

    def batches(self, steps: range, endless: bool = False) -> TrainingBatches:
        pieces, device = [self.pieces(phase) for phase in self.job.plan.phases], self.cluster.device
        return TrainingBatches(self.job, pieces, steps, device.cores, device.name, endless)

    def blank_batch(self, phase: PlannedPhase) -> Batch:
        count, spec = sum(piece.size for piece in self.pieces(phase)), self.network.spec
        shape, dtype = (
            ((*phase.settings.image_size, 3), tf.uint8) if spec.takes_images else (spec.input_shape, tf.float32)
        )
        return Batch(tf.zeros((count, *shape), dtype), tf.zeros(count, tf.int32), tf.zeros(count, tf.int64))

    def rehearse(self, first_step: int, tell: Callable[[str], None], wants_to_stop: Callable[[], bool]) -> None:
        """Runs each shape that is still to come, changing no state. This also does all the compiling."""
        tried: dict[object, int] = {}
        for phase in self.job.plan.phases:
            if phase.end_step <= first_step:
                continue
            if any(self.cluster.allgather(wants_to_stop())):
                return
            settings = phase.settings
            shape = (settings.batch_size, settings.image_size, settings.freeze_backbone, self.splits[phase.index])
            if shape not in tried:
                tried[shape] = self._fit_phase(phase, tell)
            self.splits[phase.index] = tried[shape]
        batch_size = self.job.table.eval.batch_size
        while not self._fits(lambda: self.evaluator.rehearse(self.weights_for_use)):
            if batch_size == 1:
                raise InputError(f"{self.job.table.place('eval')}: evaluating even one image runs out of memory.")
            batch_size //= 2
            tell(f"Evaluation runs out of memory: trying batches of {batch_size}.")
            self.evaluator = self._evaluator(batch_size)

    def _fit_phase(self, phase: PlannedPhase, tell: Callable[[str], None]) -> int:
        table, batch_size = self.job.table, phase.settings.batch_size
        while not self._fits(lambda: self._try_step(phase)):
            if self.splits[phase.index] == batch_size:
                place = table.place("phases", phase.index)
                raise InputError(
                    f"{place}: even one image runs out of memory. Lower image_size or use a smaller model."
                )
            split = self.splits[phase.index] = min(2 * self.splits[phase.index], batch_size)
            tell(
                f"Phase {phase.index + 1} runs out of memory: splitting each batch of {batch_size} in {split} and "
                "accumulating. The global batch is unchanged; batch norm sees the smaller parts."
            )
        return self.splits[phase.index]

    def _try_step(self, phase: PlannedPhase) -> None:
        pieces = self.pieces(phase)
        # Each size once, and at least two pieces where there are several: the second also holds the first's sums.
        sample = pieces[:1] + list({piece.size: piece for piece in pieces[1:]}.values())
        try:
            sums, _ = self.step.sum_gradients(
                self.job.plan.at(phase.start_step), sample, self.blank_batch(phase), Votes(), reduce=False
            )
            sums.tally.numpy()
        except tf.errors.ResourceExhaustedError as error:
            if self.job.table.sync_batch_norm:  # the other ranks are waiting inside the model
                raise InputError(
                    f"{self.job.table.place('phases', phase.index)}: runs out of memory, and sync_batch_norm rules out "
                    "accumulation. Lower batch_size and raise ranks, or turn it off."
                ) from error
            raise

    def _fits(self, attempt: Callable[[], None]) -> bool:
        try:
            attempt()
        except tf.errors.ResourceExhaustedError:
            return all(self.cluster.allgather(False))
        return all(self.cluster.allgather(True))

    def _evaluator(self, batch_size: int) -> Evaluator:
        data = EvaluationSet(self.job.evaluation_source(), self.job.table.eval.view(), batch_size)
        return Evaluator(self.network, data, self.cluster, self.xla)
