"""Joins this process to its job."""

import os
import socket
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hvdtrain.cluster.devices import Device, claim_device, import_tensorflow
from hvdtrain.cluster.environment import Placement, placement
from hvdtrain.cluster.messages import Alone, Messages, OverGloo, OverMpi
from hvdtrain.cluster.pulse import Pulse
from hvdtrain.errors import InputError
from hvdtrain.runs.options import DeviceOptions
from hvdtrain.terminal import warn

T = TypeVar("T")

_SIZE_ADVICE = {
    "srun": "Give srun `--mpi=pmix` (see `srun --mpi=list`), or use `hvdtrain launch --slurm`.",
    "torchrun": "Horovod does not rendezvous through these variables: start the job with `hvdtrain launch` or mpirun.",
}


@dataclass
class Cluster:
    device: Device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    messages: Messages = field(default_factory=Alone)
    pulse: Pulse = field(default_factory=Pulse)
    host: str = field(default_factory=socket.gethostname)

    def allgather(self, value: T) -> list[T]:
        self.pulse.arrive()
        return self.messages.allgather(value)

    def broadcast(self, value: T | None, root: int = 0) -> T:
        self.pulse.arrive()
        return self.messages.broadcast(value, root)

    def allreduce(self, tensor: Any, name: str) -> Any:
        """The sum over all ranks. Ranks match tensors by `name`, whatever graph each is in."""
        if self.size == 1:
            return tensor
        from horovod.tensorflow import mpi_ops

        # The public wrapper would append the name of the tensor, which differs between ranks that accumulate or not.
        return mpi_ops._allreduce(tensor, name=name, op=mpi_ops.Sum, ignore_name_scope=True)


def connect(device: str | DeviceOptions = "auto") -> Cluster:
    options = DeviceOptions(device) if isinstance(device, str) else device
    place = placement()
    if place is None or place.size == 1:
        return Cluster(claim_device(options))
    if place.launcher == "torchrun" or (place.launcher == "srun" and not _has_process_manager()):
        raise _wrong_size(place, 1)

    _configure_horovod()
    hvd = _import_horovod(place)
    messages: Messages = OverGloo() if place.launcher == "gloo" else OverMpi()
    hvd.init()
    if hvd.size() != place.size:
        raise _wrong_size(place, hvd.size())
    claimed = claim_device(options, hvd.local_rank(), hvd.local_size(), hvd.size())
    if hvd.rank() == 0 and claimed.is_gpu and not hvd.nccl_built():
        warn("this Horovod has no NCCL, so gradients go through host memory. Run `hvdtrain setup --gpu`.")
    if hvd.rank() == 0 and len(os.sched_getaffinity(0)) == 1 and (os.cpu_count() or 1) > 1:
        warn(
            "this rank is bound to one core, which its input pipeline and Horovod must share. "
            "Give mpirun `--bind-to none` (srun: `--cpus-per-task`), or use `hvdtrain launch`."
        )
    return Cluster(claimed, hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), messages)


def _configure_horovod() -> None:
    # Fusion packs tensors in the order they happen to be ready, which changes the order of each sum from run to run.
    # The trainer's fixed buckets take its place. Autotuning would turn it on again.
    os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
    os.environ.pop("HOROVOD_AUTOTUNE", None)
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "2")
    # The watchdog knows a slow save from a hang, and can name the rank; these two cannot.
    os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = "86400"
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")


def _import_horovod(place: Placement) -> Any:
    import_tensorflow()
    try:
        import horovod.tensorflow as hvd
    except Exception as error:
        raise InputError(
            f"{place.size} ranks were started, but Horovod does not load on {socket.gethostname()} ({error}). "
            "Each would train alone. Run `hvdtrain setup` there."
        ) from error
    return hvd


def _has_process_manager() -> bool:
    return "PMIX_RANK" in os.environ or "PMI_FD" in os.environ


def _wrong_size(place: Placement, found: int) -> InputError:
    advice = _SIZE_ADVICE.get(
        place.launcher, "The launcher belongs to another MPI than Horovod was built with: run `hvdtrain setup`."
    )
    return InputError(f"{place.size_variable} says {place.size} ranks, but Horovod would see {found}. {advice}")
