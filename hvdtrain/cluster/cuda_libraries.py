"""Makes XLA and cuDNN use the compilers that pip has installed beside TensorFlow, which neither does by itself."""

import ctypes
import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from hvdtrain.cluster import xla_flags

_CUDA_FOLDER_FLAG = "--xla_gpu_cuda_data_dir"


def use_pips_compilers() -> None:
    """Call before TensorFlow is imported. Whatever pip has not installed is left to the system."""
    # XLA prefers the system's ptxas, and that of CUDA 13 cannot compile for a V100.
    if toolkit := _wheel_folder("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc"):
        xla_flags.set_default(_CUDA_FOLDER_FLAG, str(toolkit))
    # cuDNN compiles attention with NVRTC. It looks in the wrong folder for it, but takes a copy that is already loaded.
    if libraries := _wheel_folder("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib"):
        for library in [*libraries.glob("libnvrtc-builtins.so.*"), *libraries.glob("libnvrtc.so.*")]:
            ctypes.CDLL(str(library))


def ptxas_version() -> str:
    """Returns the banner of the assembler that XLA will use, or nothing if there is none."""
    folders = [xla_flags.value_of(_CUDA_FOLDER_FLAG), os.environ.get("CUDA_HOME")]
    path = os.pathsep.join([*(f"{folder}/bin" for folder in folders if folder), os.environ.get("PATH", "")])
    ptxas = shutil.which("ptxas", path=path)
    return subprocess.run([ptxas, "--version"], capture_output=True, text=True).stdout if ptxas else ""


def _wheel_folder(distribution: str, folder: str) -> Path | None:
    try:
        return Path(str(metadata.distribution(distribution).locate_file(folder)))
    except metadata.PackageNotFoundError:
        return None
