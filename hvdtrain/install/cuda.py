"""Finds the CUDA 12 compiler that Horovod's NCCL build needs, and sets the build's paths to CUDA and NCCL."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

HOW_TO_GET_CUDA = (
    "Install NVIDIA's cuda-toolkit-12-9, or run `conda create -p DIR -c conda-forge cuda-version=12.9 cuda-nvcc-impl "
    "cuda-cudart-static` and set CUDA_HOME=DIR"
)
# These cover V100 to H100. The last is also included as PTX, which the driver compiles for newer GPUs.
_COMPUTE_CAPABILITIES = "70,75,80,86,89,90"
# From version 2.41 on (2.42 for rsqrt), glibc declares these functions as noexcept. CUDA 12 declares them without
# noexcept, and nvcc fails on the mismatch.
_CLASHING_FUNCTIONS = ("sinpi", "sinpif", "cospi", "cospif", "rsqrt", "rsqrtf")


@dataclass(frozen=True)
class Cuda:
    home: Path
    version: str


def find_cuda() -> Cuda | None:
    """Returns a CUDA 12 toolkit, or None. Other releases are skipped, as TensorFlow's wheels are built for CUDA 12."""
    homes = [Path(os.environ[name]) for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME") if os.environ.get(name)]
    if on_path := shutil.which("nvcc"):
        homes.append(Path(on_path).parent.parent)
    for home in [*homes, *sorted(Path("/usr/local").glob("cuda*"), reverse=True)]:
        if nvcc := shutil.which("nvcc", path=home / "bin"):
            banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
            if match := re.search(r"release (12\.\d+)", banner):
                return Cuda(home.absolute(), match[1])
    return None


def nccl_build_variables(cuda: Cuda, scratch: Path) -> dict[str, str]:
    """Returns the environment variables that make Horovod link to the NCCL wheel that TensorFlow itself loads."""
    wheel = Path(str(metadata.distribution("nvidia-nccl-cu12").locate_file("nvidia/nccl")))
    nccl = scratch / "nccl"
    (nccl / "lib").mkdir(parents=True)
    (nccl / "include").symlink_to(wheel / "include")
    (nccl / "lib" / "libnccl.so").symlink_to(wheel / "lib" / "libnccl.so.2")
    return {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_CUDA_HOME": str(cuda.home),
        "CUDACXX": str(cuda.home / "bin" / "nvcc"),
        "NVCC_PREPEND_FLAGS": f"-I{_glibc_shim(scratch)} {os.environ.get('NVCC_PREPEND_FLAGS', '')}".strip(),
        # Conda's packages have their headers and libraries only here.
        "CMAKE_PREFIX_PATH": os.pathsep.join(map(str, cuda.home.glob("targets/*-linux"))),
        "HOROVOD_BUILD_CUDA_CC_LIST": os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST", _COMPUTE_CAPABILITIES),
        "HOROVOD_NCCL_HOME": str(nccl),
        "HOROVOD_NCCL_LINK": "SHARED",
        # CMake records no run-time path for a folder on LIBRARY_PATH. That is wanted here, because this folder is
        # deleted after the build.
        "LIBRARY_PATH": os.pathsep.join(filter(None, [str(nccl / "lib"), os.environ.get("LIBRARY_PATH")])),
    }


def _glibc_shim(scratch: Path) -> Path:
    """Writes a header that renames glibc's clashing declarations, and returns its include folder.

    The renaming is safe because Horovod calls none of these functions.
    """
    (folder := scratch / "glibc" / "bits").mkdir(parents=True)
    renamings = "".join(f"#define {name}(x) glibc_{name}(x)\n" for name in _CLASHING_FUNCTIONS)
    restorings = "".join(f"#undef {name}\n" for name in _CLASHING_FUNCTIONS)
    (folder / "mathcalls.h").write_text(f"{renamings}#include_next <bits/mathcalls.h>\n{restorings}")
    return folder.parent
