"""Builds the command line that starts all ranks, for each back end.

Every such command forwards USR1 to the ranks, ends them on TERM, and exits with their status.
"""

import importlib.util
import mmap
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.install.mpi import Mpi, find_mpi, open_mpi_interfaces
from hvdtrain.launchers.hosts import Host, all_local, rank_count
from hvdtrain.launchers.remote import Ssh, forwarded_names, python_module, with_own_umask, with_variables
from hvdtrain.terminal import warn

# These interfaces have the same address on every host, so they cannot reach another host.
_HOST_ONLY_INTERFACES = "lo,docker0"
# These settings match horovodrun's. Gradients go through NCCL, and MPI's own InfiniBand layer is not safe with
# Horovod's threads.
_PML = "ob1"
_BTL_BETWEEN_HOSTS = "^openib"


@dataclass(frozen=True)
class Transport:
    """How the ranks reach each other, and which environment variables they receive."""

    gloo: bool | None = None  # None means Gloo on a single host if Horovod supports it, and otherwise MPI
    ssh: Ssh = field(default_factory=Ssh)
    interface: str | None = None
    exports: Sequence[str] = ()
    min_ranks: int | None = None  # with Gloo, the job goes on while it has this many ranks

    def uses_gloo(self, hosts: Sequence[Host]) -> bool:
        """On one host Gloo is preferred, because mpirun always listens on all interfaces."""
        if self.gloo is not None:
            return self.gloo
        return all_local(hosts) and rank_count(hosts) > 1 and not horovod_lacks_gloo()

    def command(self, hosts: Sequence[Host], program: Sequence[str]) -> list[str]:
        if not all_local(hosts):
            return self._command(hosts, program)
        gloo = self.uses_gloo(hosts)
        if rank_count(hosts) == 1 and not gloo:
            return list(program)
        if self.gloo is None and not gloo:
            warn(
                "this Horovod has no Gloo, so mpirun starts the ranks, and it listens on all interfaces. "
                "`hvdtrain setup --rebuild` adds Gloo; --mpi accepts mpirun."
            )
        return replace(self, gloo=gloo, interface=None)._command([Host("localhost", rank_count(hosts))], program)

    def _command(self, hosts: Sequence[Host], program: Sequence[str]) -> list[str]:
        if self.gloo:
            return with_variables(self.nccl_settings(), [*_gloo(self, hosts), *program])
        if (mpi := find_mpi()) is None:
            raise InputError("these ranks need MPI, and there is no mpirun on PATH. Install Open MPI, or add --gloo.")
        words = _without_lone_colons(program)
        return [*_MPI_COMMANDS[mpi.kind](mpi, self, hosts), *(words if all_local(hosts) else with_own_umask(words))]

    def nccl_settings(self) -> dict[str, str]:
        """Returns our NCCL defaults, overridden by the user's own NCCL variables."""
        settings = {"NCCL_DEBUG": "WARN"}
        # There is no default, because any list, even of exclusions, disables NCCL's own order: InfiniBand first,
        # bridges last.
        if self.interface:
            settings["NCCL_SOCKET_IFNAME"] = self.interface
        return settings | {name: os.environ[name] for name in forwarded_names() if name.startswith("NCCL_")}

    def step_variables(self) -> dict[str, str]:
        """Returns the environment variables for ranks that srun starts, where there is no mpirun to take flags."""
        variables = self.nccl_settings()
        if (mpi := find_mpi()) and mpi.kind == "mpich":
            return variables | (_mpich_interfaces(self.interface) if self.interface else {})
        for name, value in {"pml": _PML, "btl": _BTL_BETWEEN_HOSTS}.items():
            variables[f"OMPI_MCA_{name}"] = os.environ.get(f"OMPI_MCA_{name}", value)
        if self.interface and not _user_chose_interfaces():
            variables["OMPI_MCA_btl_tcp_if_include"] = self.interface
        return variables

    def passed_by_name(self) -> list[str]:
        """Returns the variables to forward by name only, because any user of the machine can read a command line."""
        with_values = self.nccl_settings()
        return [name for name in dict.fromkeys([*forwarded_names(), *self.exports]) if name not in with_values]


def _open_mpi(mpi: Mpi, transport: Transport, hosts: Sequence[Host]) -> list[str]:
    words = [str(mpi.mpirun), "-np", str(rank_count(hosts))]
    words += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    # A rank's input pipeline needs many cores, and by default mpirun would bind the rank to one.
    words += ["--bind-to", "none", "--map-by", "slot", "--oversubscribe"]
    words += _parameters("--mca", pml=_PML)
    if all_local(hosts):
        words += _parameters("--mca", btl="self,vader" if mpi.major < 5 else "self,sm")
    else:
        words += ["--host", ",".join(map(str, hosts)), "--wdir", str(Path.cwd())]
        words += _parameters("--mca", btl=_BTL_BETWEEN_HOSTS) + _open_mpi_ssh(mpi, transport.ssh)
        words += _open_mpi_interfaces(mpi, transport.interface) if _are_apart(hosts) else []
        words += [word for name in transport.passed_by_name() for word in ("-x", name)]
    for name, value in transport.nccl_settings().items():
        words += ["-x", f"{name}={value}"]
    return words


def _open_mpi_ssh(mpi: Mpi, ssh: Ssh) -> list[str]:
    """Returns Open MPI's ssh flags.

    Only this host runs ssh, so only this host needs keys. ssh stays connected, so that it detects a host that stops
    responding.
    """
    options = " ".join(ssh.options())
    if mpi.major < 5:
        words = _parameters("--mca", plm_rsh_args=options, plm_rsh_no_tree_spawn="1", orte_keep_fqdn_hostnames="1")
    else:
        words = _parameters("--prtemca", plm_ssh_args=options, plm_ssh_no_tree_spawn="1", prte_keep_fqdn_hostnames="1")
    return ["--leave-session-attached", *words]


def _open_mpi_interfaces(mpi: Mpi, interface: str | None) -> list[str]:
    if _user_chose_interfaces() or (not interface and _site_chose_interfaces()):
        return []  # Open MPI cannot combine an include list with an exclude list
    kind, names = ("include", interface) if interface else ("exclude", _HOST_ONLY_INTERFACES)
    words = ["--mca", f"btl_tcp_if_{kind}", names]
    if mpi.major < 5:
        return [*words, "--mca", f"oob_tcp_if_{kind}", names]
    # Open MPI 5's daemons avoid lo by themselves, and crash if they are told to exclude it.
    return [*words, "--prtemca", f"prte_if_{kind}", interface or "docker0"]


def _user_chose_interfaces() -> bool:
    return any("_MCA_" in name and "_if_" in name for name in os.environ)


def _site_chose_interfaces() -> bool:
    return bool(open_mpi_interfaces("btl").get("include") or open_mpi_interfaces("oob").get("include"))


def _parameters(flag: str, **settings: str) -> list[str]:
    """Returns flags for the settings that the user has not set, because a flag would override the environment."""
    users = {name.partition("_MCA_")[2] for name in os.environ}
    return [word for name, value in settings.items() if name not in users for word in (flag, name, value)]


def _mpich(mpi: Mpi, transport: Transport, hosts: Sequence[Host]) -> list[str]:
    words = [str(mpi.mpirun), "-np", str(rank_count(hosts)), "-bind-to", "none"]
    variables = transport.nccl_settings()
    if not all_local(hosts):
        words = with_variables({"HYDRA_LAUNCHER_EXTRA_ARGS": " ".join(transport.ssh.options())}, words)
        words += ["-launcher", "ssh", "-hosts", ",".join(map(str, hosts)), "-wdir", str(Path.cwd())]
        words += ["-genvlist", ",".join(transport.passed_by_name())]
        if transport.interface:
            words += ["-iface", transport.interface]
            variables |= _mpich_interfaces(transport.interface)
    for name, value in variables.items():
        words += ["-genv", name, value]
    return words


def _mpich_interfaces(interface: str) -> dict[str, str]:
    return {name: os.environ.get(name, interface) for name in ("FI_TCP_IFACE", "UCX_NET_DEVICES")}


_MPI_COMMANDS: dict[str, Callable[[Mpi, Transport, Sequence[Host]], list[str]]] = {
    "openmpi": _open_mpi,
    "mpich": _mpich,
}


def _gloo(transport: Transport, hosts: Sequence[Host]) -> list[str]:
    words = ["--hosts", ",".join(map(str, hosts))]
    words += ["--min_np", str(transport.min_ranks)] if transport.min_ranks else []
    words += ["--ssh_port", str(transport.ssh.port)] if transport.ssh.port else []
    words += ["--interface", transport.interface] if transport.interface else []
    words += [f"--export={name}" for name in transport.exports]
    return python_module("hvdtrain.launchers.gloo", *words, "--")


def horovod_lacks_gloo() -> bool:
    """Returns whether Horovod's library was compiled without Gloo. Asking Horovod itself would import TensorFlow."""
    spec = importlib.util.find_spec("horovod")
    library = spec and spec.origin and next(Path(spec.origin).parent.glob("tensorflow/mpi_lib*.so"), None)
    if not library:
        return False
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.find(b"HOROVOD_GLOO_RENDEZVOUS_ADDR") < 0  # only gloo_context.cc reads this variable


def _are_apart(hosts: Sequence[Host]) -> bool:
    return len(hosts) > 1 and not all_local(hosts)


def _without_lone_colons(program: Sequence[str]) -> list[str]:
    """Joins each lone `:` argument to the flag before it, because mpirun reads `:` as the start of a second program."""
    words: list[str] = []
    for word in program:
        if word == ":":
            words[-1] += "=:"
        else:
            words.append(word)
    return words
