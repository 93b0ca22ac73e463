"""The one command line that starts all ranks, for each back end.

Every command passes USR1 on to the ranks, ends them on TERM, and exits with their status.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.install.mpi import Mpi, find_mpi
from hvdtrain.launchers.hosts import Host, all_local, rank_count
from hvdtrain.launchers.remote import Ssh, forwarded_names, python_module

# Every host has these, with the same address, and no other host can be reached through them.
_HOST_ONLY_INTERFACES = "lo,docker0"


@dataclass(frozen=True)
class Transport:
    """How the ranks reach each other, and what they take along."""

    gloo: bool = False
    ssh: Ssh = field(default_factory=Ssh)
    interface: str | None = None
    exports: Sequence[str] = ()

    def command(self, hosts: Sequence[Host], program: Sequence[str]) -> list[str]:
        if self.gloo:
            return [*self._assignments(hosts), *_gloo(self, hosts), *program]
        if rank_count(hosts) == 1 and all_local(hosts):
            return list(program)
        if (mpi := find_mpi()) is None:
            raise InputError("several ranks need MPI, and there is no mpirun on PATH. Install Open MPI, or add --gloo.")
        return [*_MPI_COMMANDS[mpi.kind](mpi, self, hosts), *_without_lone_colons(program)]

    def nccl_settings(self, several_hosts: bool) -> dict[str, str]:
        """Our defaults, overruled by the user's own NCCL variables."""
        settings = {"NCCL_DEBUG": "WARN"}
        if self.interface or several_hosts:
            settings["NCCL_SOCKET_IFNAME"] = self.interface or f"^{_HOST_ONLY_INTERFACES}"
        return settings | {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}

    def passed_by_name(self) -> list[str]:
        """Their values stay out of the command line, which every user of the machine can read."""
        return [name for name in dict.fromkeys([*forwarded_names(), *self.exports]) if not name.startswith("NCCL_")]

    def _assignments(self, hosts: Sequence[Host]) -> list[str]:
        return ["env", *(f"{name}={value}" for name, value in self.nccl_settings(_are_apart(hosts)).items())]


def _open_mpi(mpi: Mpi, transport: Transport, hosts: Sequence[Host]) -> list[str]:
    words = [str(mpi.mpirun), "-np", str(rank_count(hosts))]
    words += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    # A rank needs many cores for its input; by default it would get one.
    words += ["--bind-to", "none", "--map-by", "slot", "--oversubscribe"]
    # Gradients go through NCCL. MPI's InfiniBand layers fail under Horovod's threads.
    parameters, runtime = {"pml": "ob1"}, {}
    if all_local(hosts):
        parameters["btl"] = "self,vader" if mpi.major < 5 else "self,sm"
    else:
        words += ["--host", ",".join(map(str, hosts)), "--wdir", str(Path.cwd())]
        words += ["--leave-session-attached"]  # so that ssh stays, and notices a silent host
        parameters["btl"] = "^openib"
        prefix, starter = ("orte", "rsh") if mpi.major < 5 else ("prte", "ssh")
        runtime[f"plm_{starter}_args"] = " ".join(transport.ssh.options())
        runtime[f"plm_{starter}_no_tree_spawn"] = "1"  # only this host needs ssh keys
        runtime[f"{prefix}_keep_fqdn_hostnames"] = "1"
        kind, interfaces = (
            ("include", transport.interface) if transport.interface else ("exclude", _HOST_ONLY_INTERFACES)
        )
        if _are_apart(hosts) and not any("_if_" in name for name in os.environ if "_MCA_" in name):
            parameters[f"btl_tcp_if_{kind}"] = interfaces
            runtime[f"{'oob_tcp' if mpi.major < 5 else 'prte'}_if_{kind}"] = interfaces
    for flag, settings in [("--mca", parameters), ("--mca" if mpi.major < 5 else "--prtemca", runtime)]:
        for name, value in settings.items():
            if f"OMPI_MCA_{name}" not in os.environ and f"PRTE_MCA_{name}" not in os.environ:
                words += [flag, name, value]
    for name, value in transport.nccl_settings(_are_apart(hosts)).items():
        words += ["-x", f"{name}={value}"]
    if not all_local(hosts):
        words += [word for name in transport.passed_by_name() for word in ("-x", name)]
    return words


def _mpich(mpi: Mpi, transport: Transport, hosts: Sequence[Host]) -> list[str]:
    words = [str(mpi.mpirun), "-np", str(rank_count(hosts)), "-bind-to", "none"]
    if not all_local(hosts):
        words = ["env", f"HYDRA_LAUNCHER_EXTRA_ARGS={' '.join(transport.ssh.options())}", *words]
        words += ["-launcher", "ssh", "-hosts", ",".join(map(str, hosts)), "-wdir", str(Path.cwd())]
        words += ["-genvlist", ",".join(transport.passed_by_name())]
        if transport.interface:
            words += ["-iface", transport.interface, "-genv", "FI_TCP_IFACE", transport.interface]
            words += ["-genv", "UCX_NET_DEVICES", os.environ.get("UCX_NET_DEVICES", transport.interface)]
    for name, value in transport.nccl_settings(_are_apart(hosts)).items():
        words += ["-genv", name, value]
    return words


_MPI_COMMANDS: dict[str, Callable[[Mpi, Transport, Sequence[Host]], list[str]]] = {
    "openmpi": _open_mpi,
    "mpich": _mpich,
}


def _gloo(transport: Transport, hosts: Sequence[Host]) -> list[str]:
    words = ["--hosts", ",".join(map(str, hosts))]
    words += ["--ssh_port", str(transport.ssh.port)] if transport.ssh.port else []
    words += ["--interface", transport.interface] if transport.interface else []
    words += [f"--export={name}" for name in transport.exports]
    return python_module("hvdtrain.launchers.gloo", *words, "--")


def _are_apart(hosts: Sequence[Host]) -> bool:
    return len(hosts) > 1 and not all_local(hosts)


def _without_lone_colons(program: Sequence[str]) -> list[str]:
    """To mpirun, a lone `:` starts a second program. As a flag's value, it can be joined to the flag."""
    words: list[str] = []
    for word in program:
        if word == ":":
            words[-1] += "=:"
        else:
            words.append(word)
    return words
