"""Starts TensorFlow quietly, on this rank's device and its share of the cores."""

import gc
import os
import platform
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import psutil

from hvdtrain.cluster.environment import placement
from hvdtrain.errors import InputError
from hvdtrain.install.gpus import nvidia_gpu_count
from hvdtrain.runs.options import DeviceOptions

_AMPERE = (8, 0)
_ONE_RANK_A_GPU = (
    "Start one rank a GPU: the table's global batch is kept on any number of ranks. For a test, give --share_gpu."
)


@dataclass(frozen=True)
class Device:
    is_gpu: bool
    cores: int
    is_deterministic: bool = False
    compile_cache: Path | None = None
    model: str = "CPU"
    is_before_ampere: bool = False  # such a GPU has neither bf16 nor fused attention

    @property
    def name(self) -> str:
        return "/GPU:0" if self.is_gpu else "/CPU:0"


def import_tensorflow() -> ModuleType:
    """Imports and returns TensorFlow, after setting the environment variables that it reads once at import.

    The user's own values take precedence, except for KERAS_BACKEND.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_GPU_THREAD_MODE", "gpu_private")
    os.environ.setdefault("TF_GPU_THREAD_COUNT", "2")
    os.environ.setdefault("TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT", "1")
    if platform.machine() == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # TensorFlow leaves oneDNN off on CPUs with only AVX2
    with _quiet(), _exempt_from_collection(), _hidden("matplotlib", "scipy.signal", "scipy.sparse"):
        import tensorflow as tf

        tf.config.list_physical_devices()
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
        tf.get_logger().setLevel("ERROR")
    return tf


def claim_device(options: DeviceOptions, local_rank: int = 0, local_size: int = 1, ranks: int = 1) -> Device:
    tf = import_tensorflow()
    gpus = [] if options.device == "cpu" else tf.config.list_physical_devices("GPU")
    if not gpus and options.device != "cpu" and (options.device == "gpu" or nvidia_gpu_count()):
        raise InputError(
            "TensorFlow cannot use any GPU on this host. Install the CUDA libraries with `hvdtrain setup --gpu`, and "
            "check the driver with nvidia-smi; TF_CPP_MIN_LOG_LEVEL=0 shows what failed to load. "
            "To train on the CPU, give --device cpu."
        )
    device = Device(bool(gpus), options.num_intraop_threads or _share_of_cores(local_size), options.deterministic)
    # With one inter-op thread, the whole backward pass runs before any allreduce starts. That is faster only when the
    # two would compete for a single core.
    may_overlap = device.cores > 1 or device.is_gpu or ranks > local_size
    own = [gpus[gpu_index(len(gpus), local_rank, local_size, options.share_gpu)]] if gpus else []
    with suppress(RuntimeError):  # a program that has already used TensorFlow keeps its settings
        tf.config.set_visible_devices(own, "GPU")
        if own and options.gpu_memory_limit:
            limit = tf.config.LogicalDeviceConfiguration(memory_limit=options.gpu_memory_limit)
            tf.config.set_logical_device_configuration(own[0], [limit])
        elif own:
            tf.config.experimental.set_memory_growth(own[0], True)
        tf.config.threading.set_intra_op_parallelism_threads(device.cores)
        tf.config.threading.set_inter_op_parallelism_threads(options.num_interop_threads or (2 if may_overlap else 1))
    if tf.config.get_visible_devices("GPU") != own:
        raise InputError(
            "TensorFlow has already taken its GPUs in this process. Call hvdtrain before any other use of it."
        )
    if options.deterministic:
        tf.config.experimental.enable_op_determinism()
    if own:
        details = tf.config.experimental.get_device_details(own[0])
        is_old = details.get("compute_capability", _AMPERE) < _AMPERE
        return replace(device, model=details.get("device_name", "GPU"), is_before_ampere=is_old)
    return device


def gpu_index(visible: int, local_rank: int, local_size: int, share: bool = False) -> int:
    if visible >= local_size or share:
        return local_rank % visible
    place = placement()
    if visible == 1 and ((place is not None and place.launcher == "srun") or "CUDA_VISIBLE_DEVICES" in os.environ):
        return 0  # the scheduler shows each task only its own GPU
    raise InputError(f"{local_size} ranks run on this host, which has {visible} GPU(s). {_ONE_RANK_A_GPU}")


def refuse_shared_gpus(places: Sequence[tuple[str, str | None]]) -> None:
    """Raises if several ranks would use the same GPU. `places` holds each rank's host and GPU UUID.

    The check needs all ranks, because a single rank cannot tell whether the scheduler gave its GPU to it alone or to
    every rank.
    """
    ranks_at = defaultdict(list)
    for rank, place in enumerate(places):
        ranks_at[place].append(rank)
    for (host, gpu), ranks in ranks_at.items():
        if gpu and len(ranks) > 1:
            raise InputError(
                f"ranks {', '.join(map(str, ranks))} on {host} would all use one GPU, {gpu}. "
                f"Check CUDA_VISIBLE_DEVICES. {_ONE_RANK_A_GPU}"
            )


def _share_of_cores(local_size: int) -> int:
    own = os.sched_getaffinity(0)
    pool = set(own)
    with suppress(psutil.Error):
        # The launcher's cores, in case it has bound this rank to fewer.
        pool |= set(psutil.Process(os.getppid()).cpu_affinity() or [])
    return max(1, min(len(own), len(pool) // local_size))


@contextmanager
def _exempt_from_collection() -> Iterator[None]:
    """Exempts the objects that TensorFlow's import creates from garbage collection.

    The import creates several hundred thousand objects that are never freed. Scanning them takes a fifth of a short
    job's time. In a long job it occasionally stalls one rank, which stalls all the others.
    """
    if "tensorflow" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _hidden(*modules: str) -> Iterator[None]:
    """Makes `modules` appear not to be installed.

    Keras imports them for plots and audio if it finds them, which takes a third of every rank's start-up time.
    """
    absent = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides what C++ code writes to standard error before its log level applies, unless the block fails."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0":
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
