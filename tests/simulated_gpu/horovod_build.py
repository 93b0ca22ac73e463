"""Compiles Horovod's real NCCL code against the simulated GPU, from the patched source that `hvdtrain setup` builds.

It calls the compiler itself, without optimising, because Horovod's own build needs nvcc and takes four times as long.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from hvdtrain.install import source
from hvdtrain.install.build import fetch_source
from tests.simulated_gpu import build

# Other back ends, and a file that others include.
_LEFT_OUT = ("/ccl_", "/ddl_", "/hip_", "/nvtx_", "/gpu_context_impl")
_LEFT_OUT_OF_GLOO = ("cuda_", "win", "redis_", "file_")
_DEFINITIONS = ["HAVE_MPI=1", "HAVE_GLOO=1", "HAVE_GPU=1", "HAVE_CUDA=1", "HAVE_NCCL=1", "EIGEN_MPL2_ONLY=1"]
_DEFINITIONS += [
    f"HOROVOD_GPU_{name}='N'" for name in ("ALLREDUCE", "ALLGATHER", "BROADCAST", "ALLTOALL", "REDUCESCATTER")
]
_DEFINITIONS += ["TENSORFLOW_VERSION=2022000000", "_GLIBCXX_USE_CXX11_ABI=1", "NDEBUG"]
# In place of Horovod's three CUDA kernels, which only nvcc compiles.
_KERNELS = """
#include "horovod/common/ops/cuda/cuda_kernels.h"
namespace horovod::common {
void BatchedD2DMemcpyCudaImpl(BatchedD2DParams&, int, cudaStream_t) {}
void BatchedScaledD2DMemcpyCudaImpl(BatchedD2DParams&, int, double, DataType, cudaStream_t) {}
void ScaleBufferCudaImpl(const void*, void*, int64_t, double, DataType, cudaStream_t) {}
}
"""


def environment(card="h100", gpus=2):
    """Returns `build.environment`, with this Horovod ahead of the installed one."""
    variables = build.environment(card, gpus)
    mpi = subprocess.run(["mpicxx", "-show"], capture_output=True, text=True, check=True).stdout
    folder = build.built_once("horovod", [source.PATCHES, _DEFINITIONS, mpi, sysconfig.get_config_var("SOABI")], _build)
    return variables | {"PYTHONPATH": os.pathsep.join([str(folder), variables["PYTHONPATH"]])}


def _gloo_sources(gloo):
    config = re.sub(r"@\w+@", "0", (gloo / "config.h.in").read_text())
    used = ("GLOO_USE_MPI", "GLOO_HAVE_TRANSPORT_TCP")
    config = re.sub(r"#cmakedefine01 (\w+)", lambda it: f"#define {it[1]} {int(it[1] in used)}", config)
    (gloo / "config.h").write_text(config)
    folders = (".", "common", "mpi", "rendezvous", "transport", "transport/tcp")
    return [it for name in folders for it in (gloo / name).glob("*.cc") if not it.name.startswith(_LEFT_OUT_OF_GLOO)]


def _build(folder):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tree = fetch_source(scratch)
        files = [it for it in tree.glob("horovod/common/**/*.cc") if not any(word in str(it) for word in _LEFT_OUT)]
        # As one file, so that the headers are parsed once.
        (scratch / "common.cc").write_text("".join(f'#include "{file}"\n' for file in sorted(files)) + _KERNELS)

        headers = [build.TENSORFLOW / "include", build.CUDA_HEADERS, build.NCCL_HEADERS, tree]
        headers += [*tree.glob("third_party/boost/*/include"), tree / "third_party/lbfgs/include"]
        headers += [tree / "third_party/flatbuffers/include", build.CUDA_HEADERS.parent / "libcudacxx/include"]
        headers += [tree / "third_party/gloo", tree / "third_party/HTTPRequest/include"]
        flags = ["-std=c++17", "-w", "-pthread", "-mf16c", "-mavx", "-include", "cstdint", "-include", "stdexcept"]
        flags += [*(f"-D{it}" for it in _DEFINITIONS), *(f"-I{it}" for it in headers)]

        # Only the names count: TensorFlow has loaded its libraries, and the linker finds the simulated ones.
        libraries = [
            scratch / it for it in ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2", "libsimulated.so")
        ]
        for library in libraries:
            build.empty_library(library)
        build.compile_library(
            tree / f"horovod/tensorflow/mpi_lib{sysconfig.get_config_var('EXT_SUFFIX')}",
            *flags,
            scratch / "common.cc",
            *_gloo_sources(tree / "third_party/gloo/gloo"),
            tree / "horovod/tensorflow/mpi_ops.cc",
            f"-Wl,--version-script={tree / 'horovod.lds'},-Bsymbolic-functions,--no-as-needed",
            *libraries,
            compiler="mpicxx",
        )
        (tree / "horovod/metadata.json").write_text(f'{{"tensorflow": "{metadata.version("tensorflow")}"}}')
        shutil.move(tree / "horovod", folder)
