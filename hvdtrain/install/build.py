"""Compiles a Horovod wheel, and caches it for reuse in every compatible environment."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from hvdtrain.atomic import write_atomically
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.install import source
from hvdtrain.install.cuda import Cuda, nccl_build_variables
from hvdtrain.install.mpi import Mpi
from hvdtrain.install.pip import pip
from hvdtrain.locations import cache_dir
from hvdtrain.terminal import Progress, say

# These tools are installed apart from the user's environment. CMake 4 refuses to build Horovod's bundled Gloo.
_BUILD_TOOLS = ["setuptools==79.0.1", "cmake==3.31.6"]
_BYTES_PER_COMPILER = 2 * 2**30


@dataclass(frozen=True)
class Target:
    """Everything that a compiled Horovod depends on."""

    tensorflow: str
    mpi: Mpi
    cuda: Cuda | None

    @property
    def label(self) -> str:
        """Returns the wheel's local version label, which lets `pip list` show which build is installed."""
        system = [sysconfig.get_config_var("SOABI"), platform.libc_ver(), self.mpi.mpirun.resolve(), source.PATCHES]
        digest = hashlib.sha256(repr(system).encode()).hexdigest()[:8]
        device = f"cuda{self.cuda.version}" if self.cuda else "cpu"
        parts = [f"tf{self.tensorflow}", f"{self.mpi.kind}{self.mpi.version}", device, f"h{digest}"]
        return ".".join(re.sub(r"[^a-z0-9]", "x", part.lower()) for part in parts)

    def __str__(self) -> str:
        operations = f"NCCL and CUDA {self.cuda.version}" if self.cuda else "no NCCL"
        return f"TensorFlow {self.tensorflow}, Python {platform.python_version()}, {self.mpi}, {operations}"


def current_target(mpi: Mpi, cuda: Cuda | None) -> Target:
    return Target(metadata.version("tensorflow"), mpi, cuda)


def cached_wheel(target: Target) -> Path | None:
    return next(_wheel_folder().glob(f"horovod-{source.VERSION}+{target.label}-*.whl"), None)


def build_wheel(target: Target) -> Path:
    _require_compilers(target.mpi)
    log = _wheel_folder() / f"{target.label}.log"
    say(f"Building Horovod {source.VERSION} for {target}. This takes a few minutes, once. Log: {log}")
    with tempfile.TemporaryDirectory(prefix="hvdtrain-build-") as name:
        scratch = Path(name)
        tree = fetch_source(scratch)
        _compile(tree, {**_build_environment(target, scratch), "HOROVOD_LOCAL_VERSION": target.label}, log)
        (built,) = (tree / "dist").glob("*.whl")
        write_atomically(wheel := log.with_name(built.name), built.read_bytes())
    return wheel


def fetch_source(scratch: Path) -> Path:
    """Downloads the build tools and Horovod into `scratch`, and returns the patched source tree.

    The download uses pip, which knows the user's mirror and proxy, and which checks the hash before it runs setup.py.
    """
    environment = _with_tools(scratch)
    pip("install", "--target", str(scratch / "tools"), *_BUILD_TOOLS, environment=environment)
    requirement = scratch / "requirement.txt"
    requirement.write_text(f"horovod=={source.VERSION} --hash=sha256:{source.SHA256}\n")
    flags = ["--no-deps", "--no-binary", "horovod", "--no-build-isolation", "--use-pep517"]
    pip("download", *flags, "--dest", str(scratch), "-r", str(requirement), environment=environment)
    return source.unpack(scratch / f"horovod-{source.VERSION}.tar.gz", scratch)


def _with_tools(scratch: Path) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("HOROVOD_")},
        "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch / "tools"), os.environ.get("PYTHONPATH")])),
        # The user's version pins are for their environment, and may conflict with the build tools'.
        "PIP_CONSTRAINT": "",
    }


def _wheel_folder() -> Path:
    folder = cache_dir() / "horovod"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be made: {error.strerror}. Set HVDTRAIN_CACHE to a writable folder."
        ) from error
    return folder


def _require_compilers(mpi: Mpi) -> None:
    needed = {os.environ.get("CXX", "g++").split()[0]: "g++", "make": "make", str(mpi.compiler): f"lib{mpi.kind}-dev"}
    if missing := {program: package for program, package in needed.items() if not shutil.which(program)}:
        raise InputError(
            f"building Horovod needs {', '.join(missing)}. "
            f"On Debian or Ubuntu: `sudo apt-get install {' '.join(missing.values())}`."
        )


def _build_environment(target: Target, scratch: Path) -> dict[str, str]:
    tools = scratch / "tools"
    # Horovod's CMake files split TensorFlow's path at spaces, so they are given a symlink whose path has no spaces.
    tensorflow = importlib.util.find_spec("tensorflow")
    assert tensorflow and tensorflow.origin
    (tools / "tensorflow").symlink_to(Path(tensorflow.origin).parent)
    compilers = max(1, min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _BYTES_PER_COMPILER))
    return {
        "MAKEFLAGS": f"-j{compilers}",
        **_with_tools(scratch),
        "MPI_HOME": str(target.mpi.mpirun.parent.parent),
        # From GCC 13 on, other headers no longer include these two indirectly.
        "CXXFLAGS": f"-include cstdint -include stdexcept {os.environ.get('CXXFLAGS', '')}",
        "HOROVOD_CMAKE": str(tools / "cmake" / "data" / "bin" / "cmake"),
        **{f"HOROVOD_WITH_{part}": "1" for part in ("TENSORFLOW", "MPI", "GLOO")},
        **{f"HOROVOD_WITHOUT_{part}": "1" for part in ("PYTORCH", "MXNET", "NVTX")},
        **(nccl_build_variables(target.cuda, scratch) if target.cuda else {}),
    }


def _compile(tree: Path, environment: dict[str, str], log: Path) -> None:
    command = [sys.executable, "-c", "import setuptools.build_meta as b; b.__legacy__.build_wheel('dist')"]
    errors: list[str] = []
    percent = 0
    with (
        log.open("w", buffering=1, encoding="utf-8") as log_file,
        Progress("Compiling Horovod", total=100) as progress,
        subprocess.Popen(
            command, cwd=tree, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as build,
    ):
        assert build.stdout
        for line in build.stdout:
            log_file.write(line)
            if (match := re.match(r"\[ *(\d+)%\]", line)) and int(match[1]) > percent:
                progress.advance(int(match[1]) - percent)
                percent = int(match[1])
            if errors or re.search(r"\berror:|CMake Error", line):
                errors.append(line)
    if build.returncode:
        raise HvdtrainError(f"Horovod did not compile. From {log}:\n{''.join(errors[:8]).rstrip()}")
