"""Divides a host's cores and memory between the input pipelines of its ranks."""

import math
from collections import defaultdict

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.memory import usable_memory
from hvdtrain.datasets.shards.splits import Split
from hvdtrain.input.augmentation import device_effects
from hvdtrain.input.augmentation.effects import needs_host
from hvdtrain.input.caches.device import DeviceCache
from hvdtrain.input.caches.host import HostCache
from hvdtrain.input.caches.slots import Slots
from hvdtrain.input.resources import Resources
from hvdtrain.input.shared_memory import Invitation, SharedFile
from hvdtrain.input.views import output_sizes
from hvdtrain.runs.job import Job
from hvdtrain.runs.options import JobOptions
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.terminal import warn

_GB = 10**9
_BYTES_A_RANK = 4 * _GB  # reserved for TensorFlow, its compiler and the input workers
_GPU_CACHE_GB = 2
_CORES_THAT_THREADS_FILL = 2


def allot_resources(job: Job, cluster: Cluster, options: JobOptions, first_step: int) -> Resources:
    """Chooses this rank's input workers and image caches. Every rank must call it."""
    cores = cluster.device.cores
    processes = options.input_workers
    if processes is None:
        processes = cores if cores > _CORES_THAT_THREADS_FILL else 0
    resources = Resources(processes or cores, processes > 0, cluster.device.name)
    if job.table.synthetic:
        return resources

    phases = [phase for phase in job.plan.phases if phase.end_step > first_step]
    resources.device_augments = _augments_on_device(cluster, options, phases)
    on_device = options.device_cache_gb
    _load_on_device(
        resources, job, cluster, phases, _GPU_CACHE_GB * cluster.device.is_gpu if on_device is None else on_device
    )
    resources.evaluation_bytes = _host_budget(cluster, options.cache_gb) / cluster.local_size
    share_host_caches(resources, job, cluster, options, first_step)
    return resources


def _augments_on_device(cluster: Cluster, options: JobOptions, phases: list[PlannedPhase]) -> bool:
    wanted = options.device_augment
    if wanted is None:
        wanted = cluster.device.is_gpu and not options.deterministic
    augmented = [it.settings for it in phases if it.settings.randaugment or it.settings.random_erasing]
    if not (wanted and augmented):
        return False
    if problem := device_effects.disagreement(augmented):
        warn(f"rank {cluster.rank} augments its images on the host, since on the device {problem}.")
    return not problem


def _host_budget(cluster: Cluster, gigabytes: float | None) -> float:
    if gigabytes is not None:
        return gigabytes * _GB
    return max(0, usable_memory() - _BYTES_A_RANK * cluster.local_size) / 2  # the other half is left for the page cache


def _evaluation_bytes(job: Job) -> int:
    if not job.table.eval.enabled:
        return 0
    source = job.evaluation_source()
    assert isinstance(source, Split)
    return 3 * int(output_sizes(job.table.eval.view(), source.sizes).prod(axis=1, dtype=int).sum())


def _by_split(job: Job, phases: list[PlannedPhase]) -> dict[Split, list[PlannedPhase]]:
    """Groups the phases by their training split, in the order in which the splits are first used."""
    groups = defaultdict(list)
    for phase in phases:
        split = job.training_split(phase)
        assert split is not None
        groups[split].append(phase)
    return groups


def _slots(split: Split, phases: list[PlannedPhase], budget: float) -> Slots:
    return Slots(split.sizes, {phase.settings.image_size for phase in phases}, budget)


def _load_on_device(
    resources: Resources, job: Job, cluster: Cluster, phases: list[PlannedPhase], gigabytes: float
) -> None:
    room = gigabytes * _GB
    for split, own in _by_split(
        job, [phase for phase in phases if not needs_host(phase.settings, resources.device_augments)]
    ).items():
        if 3 * split.sizes.prod(axis=1, dtype=int).sum() > room or not (slots := _slots(split, own, room)).hold_all:
            continue
        cache = DeviceCache.load(split, slots, cluster.device.cores, cluster.pulse.tick)
        if cache and all(cache.agrees_with_host(split, size) for size in {it.settings.image_size for it in own}):
            resources.device_caches |= {phase.index: cache for phase in own}
            room -= slots.bytes


def share_host_caches(
    resources: Resources, job: Job, cluster: Cluster, options: JobOptions, first_step: int, has_caches: bool = False
) -> None:
    """Gives each rank that has no caches yet those of its host. Every rank must call it.

    If no rank on a host has any, the first one creates them, and its budget applies to the whole host."""
    if job.table.synthetic:
        return
    everyone = cluster.allgather((cluster.host, has_caches))
    neighbours = [rank for rank, (host, _) in enumerate(everyone) if host == cluster.host]
    owner = max(neighbours, key=lambda rank: everyone[rank][1])
    if not has_caches:
        resources.host_slots.clear()
        resources.host_caches.clear()
    if cluster.rank == owner and not has_caches:
        # The evaluation cache comes first, because it saves the most time per byte.
        budget = _host_budget(cluster, options.cache_gb) - _evaluation_bytes(job) * cluster.local_size / cluster.size
        _create_caches(resources, job, [phase for phase in job.plan.phases if phase.end_step > first_step], budget)
    offer = cluster.allgather(_offer(resources) if cluster.rank == owner else [])[owner]
    for indices, room, invitation in offer if cluster.rank != owner and not has_caches else ():
        phases = [job.plan.phases[index] for index in indices]
        if file := SharedFile.join(invitation):
            (split,) = _by_split(job, phases)
            _add_cache(resources, phases, _slots(split, phases, room), file)
        else:
            warn(
                f"rank {cluster.rank} cannot reach the memory of its host's first rank, so it keeps no decoded images."
            )
    cluster.barrier()  # the invitations must stay valid until every rank has joined


def _create_caches(resources: Resources, job: Job, phases: list[PlannedPhase], budget: float) -> None:
    """The caches take no memory until they are filled."""
    in_use: list[tuple[int, int]] = []  # the last step and the bytes of each cache
    for split, own in _by_split(job, phases).items():
        room = budget - math.fsum(size for end, size in in_use if end > own[0].start_step)
        epochs = math.fsum(phase.settings.epoch[1] - phase.settings.epoch[0] for phase in own)
        if epochs > 1 and room > 0 and (slots := _slots(split, own, room)).bytes:
            in_use.append((own[-1].end_step, slots.bytes))
            _add_cache(resources, own, slots, SharedFile())


def _add_cache(resources: Resources, phases: list[PlannedPhase], slots: Slots, file: SharedFile) -> None:
    resources.host_slots |= {phase.index: slots for phase in phases}
    resources.host_caches |= dict.fromkeys((phase.index for phase in phases), HostCache(file, slots.offsets.size))


def _offer(resources: Resources) -> list[tuple[list[int], float, Invitation]]:
    """Returns the phases, the budget and the invitation of each cache that is still in use."""
    files = {resources.host_slots[phase]: cache.file for phase, cache in resources.host_caches.items()}
    return [
        ([phase for phase, it in resources.host_slots.items() if it is slots], slots.bytes, file.invitation())
        for slots, file in files.items()
    ]
