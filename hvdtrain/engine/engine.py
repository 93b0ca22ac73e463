"""Puts together everything that computes."""

import math
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.class_matching import LabelMap
from hvdtrain.engine.allreduce import Votes
from hvdtrain.engine.batch_norm_statistics import BatchNormStatistics
from hvdtrain.engine.evaluation import Evaluator
from hvdtrain.engine.execution import Execution
from hvdtrain.engine.gradients import Recipe
from hvdtrain.engine.kernels.choice import install_device_kernels
from hvdtrain.engine.network import Network
from hvdtrain.engine.objective import Objective
from hvdtrain.engine.recipe.class_weights import class_weights
from hvdtrain.engine.recipe.dropping import Dropping
from hvdtrain.engine.recipe.teaching import Teaching
from hvdtrain.engine.recipe.weight_groups import WeightGroups
from hvdtrain.engine.state import State, Weights
from hvdtrain.engine.step import Step
from hvdtrain.input.evaluation_batches import EvaluationSet
from hvdtrain.input.resources import Resources
from hvdtrain.input.training_batches import Batch, TrainingBatches
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.teacher import load_teacher
from hvdtrain.runs.job import Job
from hvdtrain.strategy.micro_batches import MicroBatch, micro_batches_of_rank
from hvdtrain.strategy.plan import PlannedPhase


class Engine:
    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        model: keras.Model,
        spec: ModelSpec,
        tensors: Mapping[str, np.ndarray],
        execution: Execution,
        resources: Resources,
        bucket_mb: float,
    ) -> None:
        table = job.table
        self.job, self.cluster, self.execution, self.resources = job, cluster, execution, resources
        teacher = load_teacher(table.teacher, spec, cluster, execution.precision) if table.teacher else None
        for each in [model, teacher.model] if teacher else [model]:
            install_device_kernels(each, cluster.device, execution.xla)
        self.network = Network(
            model,
            spec,
            bucket_bytes=bucket_mb * 2**20 if cluster.sharing_ranks > 1 else math.inf,
            separate_head=any(phase.freeze_backbone for phase in table.phases),
            synchronise=cluster.allreduce if table.sync_batch_norm and cluster.size > 1 else None,
            groups=WeightGroups.of(model, table),
        )
        self.state = State(self.network, table, execution.scaling, tensors)
        self.batch_norm = BatchNormStatistics(self, model, tensors)
        self.teaching = Teaching(teacher) if teacher else None
        objective = Objective(table, spec.multi_label, class_weights(job))
        mixes = any(phase.mixup or phase.cutmix for phase in table.phases)
        recipe = Recipe(objective, Dropping(model, table), self.teaching, mixes)
        self.step = Step(self.network, self.state, table, recipe, execution.scaling, cluster, execution.xla)
        self.evaluate_in_batches_of(table.eval.batch_size)

    @property
    def weights_for_use(self) -> Weights:
        return self.state.ema or self.state.model

    def micro_batches(self, phase: PlannedPhase) -> list[MicroBatch]:
        slices, parts, cluster = self.job.plan.slices, self.execution.phases[phase.index].parts_per_slice, self.cluster
        return micro_batches_of_rank(phase.settings.batch_size, slices, parts, cluster.rank, cluster.sharing_ranks)

    def batches(self, steps: range, endless: bool = False) -> TrainingBatches:
        micro_batches = [self.micro_batches(phase) for phase in self.job.plan.phases]
        return TrainingBatches(self.job, micro_batches, steps, self.resources, endless)

    def train_on(self, phase: PlannedPhase, batch: Batch, votes: Votes) -> tuple[tf.Tensor, Votes]:
        overlap = self.execution.phases[phase.index].overlap
        return self.step.run(phase.settings, self.micro_batches(phase), batch, votes, overlap)

    def evaluate_in_batches_of(self, size: int) -> None:
        job, settings = self.job, self.job.table.eval

        def evaluator(data: EvaluationSet, label_map: LabelMap | None = None) -> Evaluator:
            return Evaluator(self.network, data, self.cluster, self.execution.xla, label_map)

        self.named_evaluators = {
            name: evaluator(EvaluationSet(split, settings.named_sets()[name].view(), size), label_map)
            for name, (split, label_map) in job.named_sets.items()
        }
        self.evaluators = list(self.named_evaluators.values())
        if settings.enabled:
            data = EvaluationSet(job.evaluation_source(), settings.view(), size, self.resources.evaluation_bytes)
            self.evaluators.insert(0, evaluator(data))

    @property
    def evaluator(self) -> Evaluator:
        """Of the table's main set, unless evaluation is off."""
        return self.evaluators[0]
