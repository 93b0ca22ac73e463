"""The flags that say where ranks run, which `launch` and `doctor` share."""

import argparse
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.flags import at_least
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.hosts import HostList, discover_hosts, parse_hosts, read_hostfile
from hvdtrain.launchers.remote import Ssh, python_module
from hvdtrain.launchers.slurm import in_allocation
from hvdtrain.launchers.survey import Facts, Refusal, survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where")
    group.add_argument("-np", "--np", "--num_proc", type=at_least(1), help="ranks in all (default: one a GPU or slot)")
    hosts = group.add_mutually_exclusive_group()
    hosts.add_argument("-H", "--hosts", "--host", metavar="NAME:SLOTS,...", help="default: this machine")
    hosts.add_argument("-hostfile", "--hostfile", type=Path, help="a line a host: `NAME slots=4` or `NAME:4`")
    hosts.add_argument("--host_discovery_script", type=Path, metavar="SCRIPT", help="a program that prints a hostfile")
    group.add_argument("-p", "--ssh_port", type=_port, metavar="PORT", help="of sshd on the other hosts")
    group.add_argument("--network_interface", metavar="NAME", help="between hosts (default: MPI and NCCL choose)")
    starter = group.add_mutually_exclusive_group()
    starter.add_argument("--gloo", action="store_true", help="use Gloo also on several hosts")
    starter.add_argument("--mpi", action="store_true", help="use mpirun also on one host; it listens on all interfaces")
    group.add_argument(
        "-x", "--export", action="append", default=[], metavar="NAME[=VALUE]", help="pass a variable to all ranks"
    )


def names_hosts(args: argparse.Namespace) -> bool:
    return any(source is not None for source in (args.hosts, args.hostfile, args.host_discovery_script))


def uses_srun(args: argparse.Namespace) -> bool:
    """Inside an allocation, Slurm is the launcher."""
    return in_allocation() and not (names_hosts(args) or args.gloo)


def list_hosts(args: argparse.Namespace) -> HostList:
    if args.hostfile:
        return read_hostfile(args.hostfile)
    if args.host_discovery_script:
        return discover_hosts(args.host_discovery_script)
    return {"localhost": args.np} if args.hosts is None else parse_hosts(args.hosts)


def transport(args: argparse.Namespace) -> Transport:
    """Also sets the variables of `-x NAME=VALUE`, for our children to inherit."""
    names = []
    for entry in args.export:
        name, equals, value = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not (equals or name in os.environ):
            raise InputError(f"-x {name}: is not a variable that is set. Export it, or write -x NAME=VALUE.")
        os.environ.update({name: value} if equals else {})
        names.append(name)
    gloo = args.gloo if args.gloo or args.mpi else None
    return Transport(gloo, Ssh(args.ssh_port), args.network_interface, names)


def surveyor(transport: Transport, training_flags: Sequence[str] = ()) -> partial[dict[str, Facts | Refusal]]:
    return partial(survey, transport=transport, question=python_module("hvdtrain.cli.describe_host", *training_flags))


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"expected a port from 1 to 65535, got {text!r}")
    return int(text)
