"""The flags that say where ranks run, which `launch` and `doctor` share."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.flags import at_least, bare_switch, flag_group, port, texts
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.hosts import HostList, discover_hosts, parse_hosts, read_hostfile
from hvdtrain.launchers.remote import Ssh, python_module
from hvdtrain.launchers.slurm import in_allocation
from hvdtrain.launchers.survey import Facts, Refusal, survey

_where = flag_group("where")


@dataclass(frozen=True)
class WhereOptions:
    np: int | None = _where(
        None,
        at_least(1),
        "NP",
        "the number of ranks (default: one for each GPU or slot)",
        aliases=("-np", "--num_proc"),
    )
    hosts: str | None = _where(
        None, str, "NAME:SLOTS,...", "the hosts (default: this machine)", aliases=("-H", "--host"), one_of="hosts"
    )
    hostfile: Path | None = _where(
        None,
        Path,
        "FILE",
        "a file that lists each host as `NAME slots=4` or `NAME:4`",
        aliases=("-hostfile",),
        one_of="hosts",
    )
    host_discovery_script: Path | None = _where(
        None, Path, "SCRIPT", "a program that prints a hostfile", one_of="hosts"
    )
    ssh_port: int | None = _where(None, port, "PORT", "the port of sshd on the other hosts", aliases=("-p",))
    network_interface: str | None = _where(
        None, str, "NAME", "the network interface to use between hosts (default: MPI and NCCL choose)"
    )
    gloo: bool = _where(False, bare_switch, None, "use Gloo even on several hosts", one_of="starter")
    mpi: bool = _where(
        False,
        bare_switch,
        None,
        "use mpirun even on one host; mpirun listens on all network interfaces",
        one_of="starter",
    )
    export: Sequence[str] = _where(
        (), texts, "NAME[=VALUE]", "pass an environment variable to all ranks", aliases=("-x",)
    )


def names_hosts(args: WhereOptions) -> bool:
    return any(source is not None for source in (args.hosts, args.hostfile, args.host_discovery_script))


def uses_srun(args: WhereOptions) -> bool:
    """Returns whether srun starts the ranks, which is the default inside a Slurm allocation."""
    return in_allocation() and not (names_hosts(args) or args.gloo)


def list_hosts(args: WhereOptions) -> HostList:
    if args.hostfile:
        return read_hostfile(args.hostfile)
    if args.host_discovery_script:
        return discover_hosts(args.host_discovery_script)
    return {"localhost": args.np} if args.hosts is None else parse_hosts(args.hosts)


def transport(args: WhereOptions) -> Transport:
    """Returns the Transport that the flags describe.

    It also sets each `-x NAME=VALUE` in this process's environment, so that child processes inherit the variable.
    """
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
