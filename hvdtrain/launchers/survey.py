"""Collects each host's software versions and hardware before any rank starts there."""

import json
import os
import platform
import shutil
import socket
import subprocess
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from importlib import metadata

from hvdtrain.errors import ERROR_PREFIX
from hvdtrain.install.gpus import nvidia_gpu_count
from hvdtrain.install.mpi import find_mpi
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.hosts import is_local
from hvdtrain.launchers.remote import SSH_FAILED
from hvdtrain.version import VERSION

MISSING = "missing"
_ENOUGH_SHARED_MEMORY = 2**30  # the size that NCCL's manual recommends for containers
MOST_CONNECTIONS = 64
# This is long because a host may first have to index records written by other tools; ssh gives up on an unresponsive
# host much sooner.
_ANSWER_SECONDS = 1800
_MARK = "hvdtrain-host: "  # marks our line, because login scripts may print too


@dataclass(frozen=True)
class Facts:
    versions: dict[str, str]
    gpus: int
    cores: int
    shared_memory: int
    interfaces: list[str]

    def to_line(self) -> str:
        return _MARK + json.dumps(asdict(self))

    def shared_memory_problem(self) -> str | None:
        if self.shared_memory >= _ENOUGH_SHARED_MEMORY:
            return None
        return (
            f"/dev/shm has only {self.shared_memory // 2**20} MiB, and ranks on one host exchange data through it. "
            "In Docker, add --shm-size=8g; elsewhere run `mount -o remount,size=8G /dev/shm`."
        )

    def differences(self, other: "Facts") -> str:
        return ", ".join(
            f"{name} {version} against {other.versions.get(name, MISSING)}"
            for name, version in self.versions.items()
            # The part after + names the build, which may differ between hosts.
            if version.partition("+")[0] != other.versions.get(name, MISSING).partition("+")[0]
        )


@dataclass(frozen=True)
class Refusal:
    """The reason why a host cannot join the job, and how to fix that."""

    reason: str


def own_facts() -> Facts:
    versions = {"hvdtrain": VERSION, "python": ".".join(platform.python_version_tuple()[:2])}
    versions |= {name: _version_of(name) for name in ("tensorflow", "keras", "horovod")}
    versions["mpi"] = str(find_mpi() or MISSING)
    shared_memory = shutil.disk_usage("/dev/shm").total if os.access("/dev/shm", os.W_OK) else 0
    interfaces = [name for _, name in socket.if_nameindex()]
    return Facts(versions, nvidia_gpu_count(), len(os.sched_getaffinity(0)), shared_memory, interfaces)


def survey(names: Collection[str], transport: Transport, question: Sequence[str]) -> dict[str, Facts | Refusal]:
    """Runs `question`, a command that prints `Facts.to_line()`, on all hosts at once."""
    with ThreadPoolExecutor(MOST_CONNECTIONS) as pool:
        return dict(zip(names, pool.map(lambda name: _ask(name, transport, question), names), strict=True))


def _ask(name: str, transport: Transport, question: Sequence[str]) -> Facts | Refusal:
    ssh = transport.ssh
    interface = transport.interface
    login = ssh.login(name, question)
    try:
        answer = subprocess.run(login.command, input=login.first_input, capture_output=True, timeout=_ANSWER_SECONDS)
    except FileNotFoundError:
        return Refusal("cannot be reached without ssh. Install openssh-client.")
    except subprocess.TimeoutExpired:
        return Refusal(f"did not answer in {_ANSWER_SECONDS} s. Is one of its file systems stuck?")
    output = answer.stdout.decode(errors="replace")
    errors = answer.stderr.decode(errors="replace")
    if _MARK in output:
        facts = Facts(**json.loads(output.partition(_MARK)[2].splitlines()[0]))
        if interface and interface not in facts.interfaces:
            return Refusal(f"has no {interface}. Give --network_interface one of {', '.join(facts.interfaces)}.")
        return facts
    if ERROR_PREFIX in errors:
        return Refusal(errors.partition(ERROR_PREFIX)[2].strip())
    said = (errors.strip().splitlines() or [f"status {answer.returncode}"])[-1].strip().rstrip(".")
    if answer.returncode == SSH_FAILED and not is_local(name):
        trial = f"ssh {f'-p {ssh.port} ' if ssh.port else ''}{name} true"
        return Refusal(f"{said}. `{trial}` must work without a question or a password.")
    return Refusal(f"{said}. Every host needs the current folder, and hvdtrain in {question[0]}.")


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return MISSING
