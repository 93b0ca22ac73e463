"""Makes XLA and cuDNN use the CUDA compilers that pip installed with TensorFlow, which they otherwise do not."""

import ctypes
import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from hvdtrain.cluster import xla_flags

_CUDA_FOLDER_FLAG = "--xla_gpu_cuda_data_dir"


def use_pips_compilers() -> None:
    """Selects pip's CUDA compilers, where they are installed, over the system's.

    Call it before importing TensorFlow.
    """
    # XLA prefers the system's ptxas, but CUDA 13's ptxas cannot compile for a V100.
    if toolkit := _wheel_folder("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc"):
        xla_flags.set_default(_CUDA_FOLDER_FLAG, str(toolkit))
    # cuDNN compiles attention kernels with NVRTC. It searches the wrong folder for that library, but uses a copy that
    # is already loaded.
    if libraries := _wheel_folder("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib"):
        for library in [*libraries.glob("libnvrtc-builtins.so.*"), *libraries.glob("libnvrtc.so.*")]:
            ctypes.CDLL(str(library))


def ptxas_version() -> str:
    """Returns the version text of the ptxas that XLA will use, or an empty string if there is none."""
    folders = [xla_flags.value_of(_CUDA_FOLDER_FLAG), os.environ.get("CUDA_HOME")]
    path = os.pathsep.join([*(f"{folder}/bin" for folder in folders if folder), os.environ.get("PATH", "")])
    ptxas = shutil.which("ptxas", path=path)
    return subprocess.run([ptxas, "--version"], capture_output=True, text=True).stdout if ptxas else ""


def _wheel_folder(distribution: str, folder: str) -> Path | None:
    try:
        return Path(str(metadata.distribution(distribution).locate_file(folder)))
    except metadata.PackageNotFoundError:
        return None
