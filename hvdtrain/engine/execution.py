"""How a table is computed on the devices at hand. It is settled here once, and the rest only reads it."""

from dataclasses import dataclass, replace
from typing import cast

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.devices import Device
from hvdtrain.engine.loss_scale import LossScale
from hvdtrain.strategy.micro_batches import parts_per_slice
from hvdtrain.strategy.plan import Plan
from hvdtrain.strategy.table import Precision, Table


@dataclass(frozen=True)
class PhaseExecution:
    parts_per_slice: int
    overlap: bool  # of the allreduce with the backward pass


@dataclass(frozen=True)
class Execution:
    """Where a phase does not fit in memory, the warm-up replaces it with one that does."""

    precision: Precision
    xla: bool
    scaling: LossScale
    phases: tuple[PhaseExecution, ...] = ()

    @classmethod
    def for_training(
        cls, plan: Plan, cluster: Cluster, overlap: bool | None, earlier_parts: list[int] | None
    ) -> "Execution":
        table, is_gpu = plan.table, cluster.device.is_gpu
        precision = table.precision or ("fp16" if is_gpu else "fp32")
        xla = (is_gpu if table.xla is None else table.xla) and not table.sync_batch_norm
        if overlap is None:  # within a host, the allreduce is too quick to repay what cutting the backward pass costs
            overlap = cluster.size > cluster.local_size
        parts = parts_per_slice(plan, cluster.sharing_ranks, earlier_parts)
        phases = tuple(PhaseExecution(count, overlap and cluster.sharing_ranks > 1) for count in parts)
        return cls(precision, xla, LossScale.of(table, precision), phases)

    @classmethod
    def for_scoring(cls, device: Device, table: Table | None, trained_in: str, chosen: str | None) -> "Execution":
        usual = "fp32" if trained_in == "fp16" and not device.is_gpu else trained_in  # fp16 is slow on a CPU
        xla = device.is_gpu and not (table and table.xla is False)
        return cls(cast(Precision, chosen or usual), xla, LossScale())

    @property
    def parts_per_slice(self) -> list[int]:
        return [phase.parts_per_slice for phase in self.phases]

    def with_phase(self, index: int, phase: PhaseExecution) -> "Execution":
        return replace(self, phases=(*self.phases[:index], phase, *self.phases[index + 1 :]))
