"""Compiles the simulated GPU, and gives the environment in which a process finds it."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from hvdtrain.locations import cache_dir

HERE = Path(__file__).parent
TENSORFLOW = Path(importlib.util.find_spec("tensorflow").origin).parent
# TensorFlow's wheel has NVIDIA's headers.
CUDA_HEADERS = TENSORFLOW / "include/third_party/gpus/cuda/include"
CUDNN_HEADERS = TENSORFLOW / "include/third_party/gpus/cudnn/include"
NCCL_HEADERS = TENSORFLOW / "include/external/cuda_nccl/include"

_BUILDS = cache_dir() / "simulated-gpu"  # found on import, before the tests move the cache to a folder of their own
_LIBRARIES = ["cuda.so.1", "cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cufft.so.11", "cusolver.so.11"]
_LIBRARIES += ["cusparse.so.12", "cudnn.so.9", "nvidia-ml.so.1", "nccl.so.2"]
_UNDECLARED = ["__cudaRegisterFunction", "__cudaRegisterVar", "__cudaRegisterFatBinaryEnd", "__cudaUnregisterFatBinary"]
_NVIDIA_SMI = """#!/bin/sh
for number in $(seq 0 $((SIMULATED_GPUS - 1))); do
    [ "$1" = -L ] && echo "GPU $number: $SIMULATED_GPU (UUID: GPU-$number)" || echo "$SIMULATED_GPU, 575.57"
done
"""
_CUDA_13_PTXAS = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release 13.0, V13.0.88" && exit
echo "ptxas fatal : Value 'sm_70' is not defined for option 'gpu-name'" >&2
exit 255
"""


def environment(card="h100", gpus=1):
    """Returns the variables that give a process `gpus` simulated cards.

    The machine is an awkward but usual one: CUDA 12 comes from pip, and the system has CUDA 13."""
    folder = built_once("driver", [file.read_text() for file in sorted(HERE.glob("*.[ch]*"))], _build)
    return {
        "SIMULATED_GPU": card,
        "SIMULATED_GPUS": str(gpus),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "CUDA_HOME": str(folder),
        "LD_LIBRARY_PATH": str(folder / "lib"),
        "PATH": os.pathsep.join([str(folder / "bin"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(folder / "site-packages"), str(HERE.parent.parent)]),
    }


def built_once(name, sources, build):
    """Returns a folder that `build` has filled. It is kept for as long as `sources` and TensorFlow stay the same."""
    recipe = Path(build.__code__.co_filename).read_text()
    digest = hashlib.sha256(repr([sources, recipe, metadata.version("tensorflow")]).encode()).hexdigest()[:12]
    folder = _BUILDS / f"{name}-{digest}"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(_BUILDS / f"{name}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / "complete").touch()
    return folder


def compile_library(library, *arguments, compiler="g++"):
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, *arguments], check=True)


def empty_library(library):
    compile_library(library, f"-Wl,-soname,{library.name}", "-xc", os.devnull)


def _build(folder):
    (folder / "defaults.c").write_text(_default_functions())
    flags = ["-std=c++17", "-O1", "-pthread", "-Wl,-Bsymbolic"]
    includes = [f"-isystem{headers}" for headers in (CUDA_HEADERS, CUDNN_HEADERS, TENSORFLOW / "include")]
    subprocess.run(["gcc", "-fPIC", "-c", "defaults.c"], cwd=folder, check=True)
    compile_library(folder / "lib/libsimulated.so", *flags, *includes, *HERE.glob("*.cc"), folder / "defaults.o")
    for name in _LIBRARIES:
        (folder / f"lib/lib{name}").symlink_to("libsimulated.so")

    (folder / "bin").mkdir()
    for name, script in {"nvidia-smi": _NVIDIA_SMI, "ptxas": _CUDA_13_PTXAS}.items():
        (folder / "bin" / name).write_text(script)
        (folder / "bin" / name).chmod(0o755)

    # NVRTC as pip installs it, where the dynamic linker does not look.
    packages = folder / "site-packages"
    for name in ("libnvrtc.so.12", "libnvrtc-builtins.so.12.9"):
        empty_library(packages / "nvidia/cuda_nvrtc/lib" / name)
    (packages / "nvidia_cuda_nvrtc_cu12-12.9.dist-info").mkdir()
    (packages / "nvidia_cuda_nvrtc_cu12-12.9.dist-info/METADATA").write_text(
        "Name: nvidia-cuda-nvrtc-cu12\nVersion: 12.9"
    )


def _default_functions():
    """Returns C code for every function of NVIDIA's headers, which counts its calls and succeeds.

    They are weak symbols, so those that the .cc files define take their place."""
    headers = [CUDA_HEADERS / name for name in ("cuda.h", "cuda_runtime_api.h", "cublas_api.h", "cublasLt.h")]
    headers += [*CUDNN_HEADERS.glob("*.h"), *CUDA_HEADERS.parent.glob("nvml/**/nvml.h"), NCCL_HEADERS / "nccl.h"]
    names = re.findall(r"\b(?:cu|cuda|cudnn|cublas|nvml|nccl)[A-Z]\w+", "".join(map(Path.read_text, headers)))
    return "void simulated_count(const char*);\n" + "".join(
        f'__attribute__((weak)) long {name}() {{ simulated_count("{name}"); return 0; }}\n'
        for name in sorted({*names, *_UNDECLARED})
    )
