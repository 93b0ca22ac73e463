"""Build Horovod for this environment's TensorFlow, Python and MPI, with NCCL if there are NVIDIA GPUs.

The wheel is cached, so another environment with the same setup can install it in seconds.
"""

import argparse
from dataclasses import dataclass

from hvdtrain.cli import flags
from hvdtrain.errors import EXIT_DONE
from hvdtrain.flags import bare_switch, flag_group
from hvdtrain.install import horovod
from hvdtrain.terminal import say

_flag = flag_group(None)


@dataclass(frozen=True)
class SetupOptions:
    gpu: bool = _flag(
        False, bare_switch, None, "build with NCCL even if this machine has no visible GPU", one_of="device"
    )
    cpu: bool = _flag(False, bare_switch, None, "build without NCCL", one_of="device")
    rebuild: bool = _flag(False, bare_switch, None, "compile Horovod even if it is already installed or cached")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, SetupOptions)


def run(typed: argparse.Namespace) -> int:
    args = flags.options_from(typed, SetupOptions)
    target = horovod.choose_target(args.gpu if args.gpu or args.cpu else None)
    if args.rebuild or not horovod.is_installed(target) or horovod.fault(target):
        horovod.install(target, args.rebuild)
    say(f"Horovod is ready, with {target.mpi}.")
    return EXIT_DONE
