"""Predicts a run's time and cost from what `hvdtrain bench` measured. docs/scale.md explains the formula."""

import math
from typing import Any, NamedTuple

from hvdtrain.errors import InputError
from hvdtrain.strategy.micro_batches import grain_for, step_time
from hvdtrain.strategy.plan import Plan, PlannedPhase
from hvdtrain.strategy.speeds import PhaseSpeed, Speeds

_HOP_SECONDS = 25e-6  # the latency between two hosts
_BYTES_A_GIGABIT = 1e9 / 8


class _StepTime(NamedTuple):
    total: float
    waiting: float  # the time spent waiting for the allreduce


def forecast(
    plan: Plan, speeds: Speeds, running: int, price_per_hour: float | None, network_gbps: float | None = None
) -> dict[str, Any]:
    if speeds.as_ranks:
        raise InputError(
            "--bench was measured with --as_ranks, so on no network. Run `hvdtrain bench` on the real ranks."
        )
    if speeds.model != plan.table.model or (speeds.world_size != running and not speeds.hosts):
        raise InputError(
            f"--bench measured {speeds.model} on {speeds.world_size} rank(s), and this plan is for "
            f"{plan.table.model} on {running}. Run `hvdtrain bench` for this job."
        )
    phase_seconds = []
    waiting = 0.0
    for phase in plan.phases:
        step = _a_step(
            _measured(plan, phase, speeds), speeds, _share(plan, phase, speeds, running), running, network_gbps
        )
        phase_seconds.append((phase.end_step - phase.start_step) * step.total)
        waiting += (phase.end_step - phase.start_step) * step.waiting
    evaluating = plan.evaluation_count() * speeds.eval_seconds * speeds.world_size / running
    seconds = speeds.startup_seconds + sum(phase_seconds) + evaluating
    return {
        "seconds": seconds,
        "cost": None if price_per_hour is None else seconds / 3600 * price_per_hour,
        "ranks": running,
        "measured_ranks": speeds.world_size,
        "startup_seconds": speeds.startup_seconds,
        "phase_seconds": phase_seconds,
        "allreduce_seconds": waiting,
        "eval_seconds": evaluating,
    }


def _measured(plan: Plan, phase: PlannedPhase, speeds: Speeds) -> PhaseSpeed:
    settings = phase.settings
    slices = speeds.slices or plan.slices
    for it in reversed(speeds.phases):
        shape = (it.image_size, it.global_batch, it.freeze_backbone, it.patch_dropout)
        if shape == (
            settings.image_size,
            settings.batch_size * slices,
            settings.freeze_backbone,
            settings.patch_dropout,
        ):
            return it
    raise InputError(
        f"{plan.table.place('phases', phase.index)}: --bench did not measure this phase's size and batch. "
        "Run `hvdtrain bench` with this table."
    )


def _share(plan: Plan, phase: PlannedPhase, speeds: Speeds, running: int) -> float:
    """Returns the busiest rank's work on `running` ranks, over that in the measurement."""
    batch_size = phase.settings.batch_size
    grain = grain_for(plan.table)
    measured = step_time(batch_size, speeds.slices or plan.slices, speeds.world_size, grain)
    return step_time(batch_size, plan.slices, running, grain) / measured


def _a_step(measured: PhaseSpeed, speeds: Speeds, share: float, running: int, network_gbps: float | None) -> _StepTime:
    """Predicts the time of one step on `running` ranks.

    A rank's compute time scales with its share of the batch. So does the allreduce time that overlaps with compute."""
    waited = min(max(measured.together - max(measured.compute, measured.input), 0), measured.allreduce)
    allreduce = _allreduce_seconds(measured, speeds, running, network_gbps)
    waiting = max(allreduce - (measured.allreduce - waited) * share, 0)
    return _StepTime((measured.together - waited) * share + waiting, waiting)


def _allreduce_seconds(measured: PhaseSpeed, speeds: Speeds, running: int, network_gbps: float | None) -> float:
    """Predicts the allreduce time on `running` ranks.

    The data travels around a ring of the ranks, and the signal to start each bucket travels up and down a tree of
    hosts."""
    if running == speeds.world_size:
        return measured.allreduce
    assert speeds.hosts and speeds.buckets and speeds.allreduce_bytes
    hosts = math.ceil(running * speeds.hosts / speeds.world_size)

    def ring(members: int) -> float:
        return 2 * (members - 1) / members

    def hops(count: int) -> float:
        return 2 * math.log2(count) * (speeds.buckets or 1) * _HOP_SECONDS

    transfer = max(measured.allreduce - hops(speeds.hosts), 0)
    transfer *= ring(running) / ring(speeds.world_size) if speeds.world_size > 1 else 0
    if hosts > 1 and network_gbps:
        size = 0 if measured.freeze_backbone else speeds.allreduce_bytes
        transfer = max(transfer, ring(running) * size / (network_gbps * _BYTES_A_GIGABIT))
    elif hosts > speeds.hosts == 1:
        raise InputError(
            f"--bench measured one host, and {running} ranks take {hosts} like it. "
            "Give the speed of a host's network as --network_gbps, or run `hvdtrain bench` on two."
        )
    return transfer + hops(hosts)
