"""Installs a working Horovod into this environment."""

import re
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.install import source
from hvdtrain.install.build import Target, build_wheel, cached_wheel, current_target
from hvdtrain.install.cuda import HOW_TO_GET_CUDA, Cuda, find_cuda
from hvdtrain.install.gpus import nvidia_gpu_count
from hvdtrain.install.mpi import find_mpi
from hvdtrain.install.pip import pip
from hvdtrain.terminal import say, warn

# The trial runs a real allreduce, because `horovodrun --check-build` can report success for a broken build.
_TRIAL = """
import sys
from hvdtrain.cluster.loopback import keep_to_loopback
keep_to_loopback()
import tensorflow as tf, horovod.tensorflow as hvd
from mpi4py import MPI
hvd.init()
assert hvd.allreduce(tf.constant([3.0]), op=hvd.Sum).numpy() == 3 * MPI.COMM_WORLD.size, "wrong sum"
assert hvd.nccl_built() or sys.argv[1] == "cpu", "built without NCCL"
hvd.shutdown()
"""
_TRIAL_SECONDS = 300


def ensure_horovod(gpu: bool = False) -> None:
    """Builds and installs Horovod, unless a suitable build is already installed.

    The build includes NCCL if `gpu` is true or the machine has GPUs, provided that CUDA 12's nvcc is there.
    """
    target = choose_target(gpu or None)
    if not is_installed(target):
        install(target)


def choose_target(gpu: bool | None) -> Target:
    """Returns the target to build for. If `gpu` is None, it uses NCCL when the machine has GPUs and CUDA."""
    if (mpi := find_mpi()) is None:
        raise InputError(
            "Horovod needs MPI, and there is no mpirun on PATH. Load your cluster's MPI module, "
            "or on Debian or Ubuntu run `sudo apt-get install openmpi-bin libopenmpi-dev`."
        )
    return current_target(mpi, _choose_cuda(gpu))


def is_installed(target: Target) -> bool:
    """Returns whether a Horovod that suits `target` is installed.

    hvdtrain's own builds have their target in their version label. Any other build must pass a trial allreduce.
    """
    try:
        label = metadata.version("horovod").partition("+")[2]
    except metadata.PackageNotFoundError:
        return False
    if not label.startswith("tf"):
        return fault(target) is None
    # An NCCL build also works on a machine without GPUs, such as a login node that shares the environment.
    return target.label in (label, re.sub(r"\.cuda\w+\.", ".cpu.", label))


def install(target: Target, rebuild: bool = False) -> None:
    if target.cuda:
        install_cuda_libraries()
    wheel = (None if rebuild else cached_wheel(target)) or build_wheel(target)
    say(f"Installing {wheel}")
    pip("install", "--force-reinstall", "--no-deps", str(wheel))
    pip("install", str(wheel))  # adds the wheel's requirements, without reinstalling those already present
    if reason := fault(target):
        pip("uninstall", "--yes", "horovod")
        raise HvdtrainError(f"Horovod {source.VERSION} was built, but fails an allreduce:\n{reason}")


def install_cuda_libraries() -> None:
    """Installs the requirements of hvdtrain's `gpu` extra, regardless of how hvdtrain itself was installed."""
    wanted = []
    for requirement in map(Requirement, metadata.requires("hvdtrain") or []):
        if requirement.marker and requirement.marker.evaluate({"extra": "gpu"}):
            requirement.marker = None
            wanted.append(str(requirement))
    say("Installing the CUDA libraries that are missing (up to 3 GB)")
    pip("install", *wanted)


def fault(target: Target) -> str | None:
    """Runs a trial allreduce with the installed Horovod. Returns why it failed, or None if it worked."""
    command = [sys.executable, "-c", _TRIAL, "gpu" if target.cuda else "cpu"]
    try:
        trial = subprocess.run(command, capture_output=True, errors="replace", timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"No answer in {_TRIAL_SECONDS} s."
    if trial.returncode == 0:
        return None
    return "\n".join(trial.stderr.strip().splitlines()[-10:]) or f"It ended with status {trial.returncode}."


def _choose_cuda(gpu: bool | None) -> Cuda | None:
    if gpu is False or (gpu is None and nvidia_gpu_count() == 0):
        return None
    if cuda := find_cuda():
        return cuda
    lack = "Horovod's NCCL build needs CUDA 12's nvcc, and none is in CUDA_HOME, on PATH or under /usr/local."
    if gpu:
        raise InputError(f"{lack} {HOW_TO_GET_CUDA}.")
    warn(f"{lack} Without NCCL, gradients pass through host memory. {HOW_TO_GET_CUDA}, then run `hvdtrain setup`.")
    return None
