"""One rank's part in a job: which samples it takes, and how it computes them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.class_matching import LabelMap
from hvdtrain.datasets.shards.names import TRAIN
from hvdtrain.engine.allreduce import GradientAllreduce, Sums, Votes
from hvdtrain.engine.batch import Batch, Share, Variant
from hvdtrain.engine.learner import Learner
from hvdtrain.engine.step import Step
from hvdtrain.input.evaluation_batches import EvaluationSet
from hvdtrain.input.resources import Resources
from hvdtrain.input.training_batches import TrainingBatches
from hvdtrain.runs.job import Job
from hvdtrain.strategy.micro_batches import Grain, MicroBatchRange, grain_for, micro_batches_of_rank, parts_per_slice
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.tasks.evaluation import Evaluator, UserMetric
from hvdtrain.tasks.neighbours import NeighbourEvaluator

_NO_VOTES = Votes()


@dataclass(frozen=True)
class PhaseExecution:
    parts_per_slice: int
    overlap: bool  # whether the allreduce overlaps the backward pass


@dataclass(frozen=True, eq=False)
class Replica:
    """One rank's immutable setup for training and evaluating.

    When the job, the ranks or the available memory change, a new replica is made that reuses the same `step`."""

    step: Step
    job: Job
    cluster: Cluster
    resources: Resources
    allreduce: GradientAllreduce | None  # None if there is only one rank
    phases: tuple[PhaseExecution, ...]
    evaluation_batch_size: int
    grain: Grain = None

    @classmethod
    def of(
        cls,
        step: Step,
        job: Job,
        cluster: Cluster,
        resources: Resources,
        overlap: bool | None = None,
        earlier_parts: list[int] | None = None,
        whole_slices: bool = False,
    ) -> "Replica":
        """`earlier_parts` is what `parts_per_slice` was before the run was resumed."""
        # Within one host, the allreduce is so fast that splitting the backward pass costs more than it saves.
        if overlap is None:
            overlap = cluster.size > cluster.local_size
        allreduce = None
        if cluster.sums_gradients:
            buckets = len(step.learner.network.segments)
            allreduce = GradientAllreduce(cluster, buckets, job.plan.slices, job.table.compression == "fp16")
        network = step.learner.network
        has_batch_norm = bool(network.batch_norm_momenta)
        grain = None if whole_slices else grain_for(job.table, has_batch_norm, network.has_random_layers)
        parts = parts_per_slice(job.plan, cluster.sharing_ranks, earlier_parts, grain)
        phases = tuple(PhaseExecution(count, overlap and allreduce is not None) for count in parts)
        return cls(step, job, cluster, resources, allreduce, phases, job.table.eval.batch_size, grain)

    def regrouped(self, grain: Grain) -> "Replica":
        """Returns a replica for the cluster's present ranks."""
        parts = parts_per_slice(self.job.plan, self.cluster.size, self.parts_per_slice, grain)
        phases = tuple(replace(phase, parts_per_slice=count) for phase, count in zip(self.phases, parts, strict=True))
        return replace(self, phases=phases, grain=grain).with_evaluators_of(self)

    def with_evaluators_of(self, other: "Replica") -> "Replica":
        """Returns this replica, which takes over the other's evaluators with their programs and cached images."""
        vars(self).update({name: it for name, it in vars(other).items() if name in ("evaluator", "named_evaluators")})
        return self

    def with_phase(self, index: int, execution: PhaseExecution) -> "Replica":
        return replace(self, phases=(*self.phases[:index], execution, *self.phases[index + 1 :]))

    @property
    def learner(self) -> Learner:
        return self.step.learner

    @property
    def parts_per_slice(self) -> list[int]:
        return [phase.parts_per_slice for phase in self.phases]

    @property
    def cuts_slices(self) -> bool:
        """Whether any rank has a piece of a slice."""
        ranks = range(self.cluster.sharing_ranks)
        shares = (self.micro_batches(phase, rank) for phase in self.job.plan.phases for rank in ranks)
        return any(it.cut_from for share in shares for it in share)

    def micro_batches(self, phase: PlannedPhase, rank: int | None = None) -> list[MicroBatchRange]:
        rank = self.cluster.rank if rank is None else rank
        parts = self.phases[phase.index].parts_per_slice
        return micro_batches_of_rank(
            phase.settings.batch_size, self.job.plan.slices, parts, rank, self.cluster.sharing_ranks, self.grain
        )

    def share(self, phase: PlannedPhase, micro_batches: list[MicroBatchRange] | None = None) -> Share:
        own = micro_batches or self.micro_batches(phase)
        has_features = phase.index in self.resources.features
        variant = Variant(phase.settings.freeze_backbone, phase.settings.patch_dropout, has_features)
        overlap = self.phases[phase.index].overlap and not has_features
        return Share(tuple(it.size for it in own), variant, overlap, tuple(it.cut_from for it in own))

    def batches(self, steps: range, endless: bool = False) -> TrainingBatches:
        micro_batches = [self.micro_batches(phase) for phase in self.job.plan.phases]
        return TrainingBatches(self.job, micro_batches, steps, self.resources, endless)

    def train_on(
        self,
        phase: PlannedPhase,
        batch: Batch,
        votes: Votes = _NO_VOTES,
        on_own_sums: Callable[[Sums], None] | None = None,
    ) -> tuple[tf.Tensor, Votes]:
        """Takes one training step. All ranks must call it."""
        return self.step(batch, self.share(phase), self.allreduce, votes, on_own_sums)

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        """The evaluator of the table's main set."""
        view = self.job.table.eval.view()
        cache_bytes = self.resources.evaluation_bytes
        return self._evaluator(
            EvaluationSet(self.job.evaluation_source(), view, self.evaluation_batch_size, cache_bytes)
        )

    @functools.cached_property
    def named_evaluators(self) -> dict[str, Evaluator]:
        settings = self.job.table.eval.named_sets()
        return {
            name: self._evaluator(EvaluationSet(split, settings[name].view(), self.evaluation_batch_size), label_map)
            for name, (split, label_map) in self.job.named_sets.items()
        }

    @property
    def evaluators(self) -> list[Evaluator]:
        return [self.evaluator, *self.named_evaluators.values()] if self.job.table.eval.enabled else []

    def _evaluator(self, data: EvaluationSet, label_map: LabelMap | None = None) -> Evaluator:
        metrics = [UserMetric(name) for name in self.job.table.eval.metrics]
        arguments = self.learner.network, data, self.cluster, self.learner.xla, label_map, metrics
        if neighbours := self.job.table.eval.knn:
            return NeighbourEvaluator(
                *arguments, self.job.splits[self.job.table.eval.data_dir, TRAIN], None, neighbours
            )
        return Evaluator(*arguments)
