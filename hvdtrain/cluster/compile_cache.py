"""Caches XLA's compiled programs and autotuning results on disk, so that a restarted job does not compile again."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path

from hvdtrain.cluster import xla_flags
from hvdtrain.cluster.cuda_libraries import ptxas_version
from hvdtrain.install.gpus import gpu_models
from hvdtrain.locations import cache_dir, user_path
from hvdtrain.runs.options import DeviceOptions
from hvdtrain.terminal import warn

_FLAGS = {
    "TF_XLA_FLAGS": ("--tf_xla_persistent_cache_directory", "programs"),
    "XLA_FLAGS": ("--xla_gpu_per_fusion_autotune_cache_dir", "autotuning"),
}
_ROOM_BYTES = 2**30  # the free space required, because a failed cache write fails the compilation


def use_compile_cache(options: DeviceOptions) -> Path | None:
    """Turns on the compile cache, and returns its folder, or None if no cache is used.

    Call it before TensorFlow is imported. By default only GPU runs use a cache, because CPU runs compile little.
    """
    gpus = "" if options.device == "cpu" else gpu_models()
    if (options.compile_cache or "").lower() == "none" or not (options.compile_cache or gpus):
        return None
    root = user_path(options.compile_cache) if options.compile_cache else cache_dir() / "compiled"
    folder = root.absolute() / _fingerprint(options, gpus)
    try:
        for _, name in _FLAGS.values():
            (folder / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder / name).close()
        problem = "has less than 1 GiB free" if shutil.disk_usage(folder).free < _ROOM_BYTES else None
    except OSError as error:
        problem = f"cannot be written: {error.strerror}"
    if problem:
        warn(f"{root}: {problem}. Every start will compile again; choose another --compile_cache.")
        return None
    for variable, (flag, name) in _FLAGS.items():
        xla_flags.set_default(flag, str(folder / name), variable)
    # TensorFlow's own kernels reach an H100 as PTX, which the driver would compile again in every new container.
    if gpus:
        os.environ.setdefault("CUDA_CACHE_PATH", str(folder / "driver"))
    return folder


@contextmanager
def emptied_on_failure(folder: Path | None, failure: type[Exception]) -> Iterator[None]:
    """Empties the cache if the block raises `failure`.

    XLA fails on a damaged cache entry, such as one left by a power cut, and would otherwise fail again at every start.
    """
    try:
        yield
    except failure:
        if folder:
            for entry in folder.glob("*/*"):
                with suppress(OSError):  # the other ranks are doing the same
                    entry.unlink()
            warn(f"{folder} has been emptied, in case it caused this. `--compile_cache none` rules it out.")
        raise


def _fingerprint(options: DeviceOptions, gpus: str) -> str:
    """Returns a hash of the libraries, settings and hardware that the compiled machine code depends on.

    XLA's own cache key covers only the program, so each fingerprint gets a separate cache folder.
    """
    libraries = sorted(
        f"{it.name} {it.version}" for it in distributions() if re.match("tensorflow|nvidia", it.name or "")
    )
    settings = sorted(item for item in os.environ.items() if item[0] in _FLAGS or item[0].startswith("TF_CUDNN"))
    features = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = (features and features[1], len(os.sched_getaffinity(0)), options.num_intraop_threads)
    machine = (gpus, ptxas_version()) if gpus else cpu
    return hashlib.sha256(repr((libraries, settings, machine, options.deterministic)).encode()).hexdigest()[:16]
