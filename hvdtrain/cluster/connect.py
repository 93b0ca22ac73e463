"""Connects this process to the other ranks of its job."""

import functools
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from hvdtrain.cluster.compile_cache import use_compile_cache
from hvdtrain.cluster.cuda_libraries import use_pips_compilers
from hvdtrain.cluster.devices import Device, claim_device, import_tensorflow, refuse_shared_gpus
from hvdtrain.cluster.environment import Placement, placement
from hvdtrain.cluster.loopback import is_on_one_host, keep_to_loopback
from hvdtrain.cluster.mesh import Mesh
from hvdtrain.cluster.messages import Alone, Messages, OverGloo, OverMpi
from hvdtrain.cluster.nccl import NcclLog, Route, describe_routes, fallback_warning, listen_to_nccl
from hvdtrain.cluster.pulse import Pulse
from hvdtrain.cluster.seats import Seat
from hvdtrain.errors import InputError
from hvdtrain.install.gpus import own_gpus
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
    as_ranks: int | None = None  # if set, a single process imitates rank 0 of a job with this many ranks
    has_horovod: bool = False
    nccl_log: NcclLog | None = None
    mesh: Mesh = field(default_factory=Mesh)
    may_change: bool = False  # whether the ranks can regroup, which changes the numbers above

    def move(self, variables: Mapping[str, str]) -> None:
        """Takes a place in a new group of ranks."""
        numbers = (int(variables[f"HOROVOD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        self.rank, self.size, self.local_rank, self.local_size = numbers
        self.as_ranks = None
        self.pulse.recount()
        self.mesh.connect(variables)

    @property
    def sharing_ranks(self) -> int:
        """The number of ranks that share a batch. It is `size`, unless `--as_ranks` imitates a larger job."""
        return self.as_ranks or self.size

    @property
    def sums_gradients(self) -> bool:
        """Whether a step has an allreduce. It has one on a single rank too, if others may join."""
        return self.has_horovod or self.sharing_ranks > 1

    @property
    def has_nccl(self) -> bool:
        """Whether Horovod is installed, and was built with NCCL."""
        try:
            import horovod.tensorflow as hvd
        except ImportError:
            return False
        return bool(hvd.nccl_built())

    def allgather(self, value: T) -> list[T]:
        self.pulse.arrive()
        return self.messages.allgather(value)

    def broadcast(self, value: T | None, root: int = 0) -> T:
        self.pulse.arrive()
        return self.messages.broadcast(value, root)

    def barrier(self) -> None:
        self.allgather(None)

    def any_rank(self, condition: object) -> bool:
        """Returns whether the condition holds on any rank. All ranks must call this method."""
        return any(self.allgather(bool(condition)))

    def allreduce_array(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of a NumPy array over all ranks. Unlike a gather, its size does not grow with the ranks."""
        if self.size == 1 or not values.size:
            return values
        import tensorflow as tf

        self.pulse.arrive()
        with tf.device("/CPU:0"):
            return self.allreduce(tf.constant(values), "total").numpy()

    def allreduce(self, tensor: Any, name: str) -> Any:
        """Returns the sum of a tensor over all ranks. Tensors are matched by `name`, whichever graph each is in."""
        if not self.has_horovod:
            return tensor
        from horovod.tensorflow import mpi_ops

        # Horovod's public wrapper would append the tensor's own name, which differs between ranks that accumulate
        # gradients and ranks that do not.
        return mpi_ops._allreduce(tensor, name=name, op=mpi_ops.Sum, ignore_name_scope=True)

    def nccl_transport(self) -> tuple[str, str | None]:
        """Returns the transport of NCCL's last allreduce, and a warning if it is slow. All ranks must call this."""
        if self.size == 1 or not self.device.is_gpu:
            return "", None
        routes, hosts = zip(
            *self.allgather((self.nccl_log.route() if self.nccl_log else Route(), self.host)), strict=True
        )
        return describe_routes(routes), fallback_warning(routes, hosts)


def connect(device: str | DeviceOptions = "auto", seat: Seat | None = None) -> Cluster:
    """With a `seat`, the ranks can later regroup."""
    options = DeviceOptions(device) if isinstance(device, str) else device
    place = placement()
    if options.device != "cpu" and own_gpus():
        use_pips_compilers()
    compile_cache = use_compile_cache(options)
    if place is None or (place.size == 1 and not seat):
        if options.as_ranks:
            _import_horovod("--as_ranks runs real collectives", "")
            _start_horovod(options, hosts=1)
        claimed = replace(claim_device(options), compile_cache=compile_cache)
        return Cluster(claimed, as_ranks=options.as_ranks, has_horovod=bool(options.as_ranks))
    if options.as_ranks:
        raise InputError(
            f"--as_ranks is for a single process, and {place.size} were started. Leave out one of the two."
        )
    if place.launcher == "torchrun" or (place.launcher == "srun" and not _has_process_manager()):
        raise _wrong_size(place, 1)

    nccl_log = None if options.device == "cpu" else listen_to_nccl()
    hvd = _import_horovod(f"{place.size} ranks were started", " Each would train alone.")
    messages: Messages = OverGloo() if place.launcher == "gloo" else OverMpi()
    if seat:
        _allow_regrouping()
    mesh = _start_horovod(options, _count_hosts(place, messages))
    if hvd.size() != place.size:
        raise _wrong_size(place, hvd.size())
    claimed = replace(_claim_own_device(options, hvd, messages, seat), compile_cache=compile_cache)
    if hvd.rank() == 0 and claimed.is_gpu and not hvd.nccl_built():
        warn("this Horovod has no NCCL, so gradients go through host memory. Run `hvdtrain setup --gpu`.")
    if hvd.rank() == 0 and len(os.sched_getaffinity(0)) == 1 and (os.cpu_count() or 1) > 1:
        warn(
            "this rank is bound to one core, which its input pipeline and Horovod must share. "
            "Give mpirun `--bind-to none` (srun: `--cpus-per-task`), or use `hvdtrain launch`."
        )
    numbers = (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size())
    cluster = Cluster(claimed, *numbers, messages, has_horovod=True, nccl_log=nccl_log, mesh=mesh)
    return replace(cluster, may_change=True, as_ranks=seat.joins or None) if seat else cluster


def _claim_own_device(options: DeviceOptions, hvd: Any, messages: Messages, seat: Seat | None) -> Device:
    slot, slots = (seat.slot, seat.slots) if seat else (hvd.local_rank(), hvd.local_size())
    claim = functools.partial(claim_device, options, slot, slots, (seat and seat.joins) or hvd.size())
    if options.share_gpu:
        # NCCL rejects two ranks that share a GPU on one host, so each rank pretends to be a separate host.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-slot-{slot}"
        if is_on_one_host(os.environ):
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        return claim()
    # Sending a message over Gloo starts TensorFlow's runtime, so under Gloo the device must be chosen first.
    claimed = claim() if isinstance(messages, OverGloo) else None
    gpus = [] if options.device == "cpu" else own_gpus()
    own = gpus[slot % len(gpus)] if gpus else None
    refuse_shared_gpus(messages.allgather((socket.gethostname(), own)))
    return claimed or claim()


def _configure_horovod() -> None:
    # Tensor fusion packs tensors in whatever order they become ready, so the order of summation varies between runs.
    # The trainer uses fixed buckets instead. Horovod's autotuning would turn fusion back on.
    os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
    os.environ.pop("HOROVOD_AUTOTUNE", None)
    # Horovod's stall check and Gloo's timeout are left to the watchdog. Unlike them, it can tell a slow save from a
    # hang, and can name the rank at fault.
    os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = "86400"
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")


def _allow_regrouping() -> None:
    os.environ["HOROVOD_ELASTIC"] = "1"  # NCCL is aborted after an error, and does not end the process
    # The update must not be queued behind an allreduce that may yet be aborted.
    os.environ["HOROVOD_ENABLE_ASYNC_COMPLETION"] = "0"
    os.environ.setdefault("HOROVOD_LOG_LEVEL", "fatal")  # every survivor would report the same lost peer


def _import_horovod(reason: str, danger: str) -> Any:
    keep_to_loopback()
    _configure_horovod()
    import_tensorflow()
    try:
        import horovod.tensorflow as hvd
    except Exception as error:
        raise InputError(
            f"{reason}, but Horovod does not load on {socket.gethostname()} ({error}).{danger} "
            "Run `hvdtrain setup` there."
        ) from error
    return hvd


def _count_hosts(place: Placement, messages: Messages) -> int:
    """Counts the job's hosts. This runs before Horovod has started, when messages work only over MPI."""
    if place.launcher == "gloo":
        return -(-place.size // int(os.environ["HOROVOD_LOCAL_SIZE"]))  # a lower bound
    return len(set(messages.allgather(socket.gethostname())))


def _start_horovod(options: DeviceOptions, hosts: int) -> Mesh:
    # With asynchronous completion, the GPU stream waits for an allreduce instead of the host, so the host can queue the
    # update and the next step. But the rest of the backward pass waits too, so it cannot overlap the allreduce.
    overlaps = hosts > 1 if options.overlap is None else options.overlap
    os.environ.setdefault("HOROVOD_ENABLE_ASYNC_COMPLETION", "0" if overlaps else "1")
    # Each step waits for Horovod's next cycle, whose length is in milliseconds. On a CPU, a shorter cycle takes compute
    # time from the model.
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.5" if options.device != "cpu" and own_gpus() else "2")
    mesh = Mesh()
    mesh.connect({})
    return mesh


def _has_process_manager() -> bool:
    return "PMIX_RANK" in os.environ or "PMI_FD" in os.environ


def _wrong_size(place: Placement, found: int) -> InputError:
    advice = _SIZE_ADVICE.get(
        place.launcher, "The launcher belongs to another MPI than Horovod was built with: run `hvdtrain setup`."
    )
    return InputError(f"{place.size_variable} says {place.size} ranks, but Horovod would see {found}. {advice}")
