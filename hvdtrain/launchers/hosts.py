"""Parses host lists in Open MPI's and Horovod's formats, and assigns ranks to the hosts."""

import re
import socket
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.text_files import decode_text, read_text

_MAX_HOSTFILE_BYTES = 2**20
_DISCOVERY_SECONDS = 60
# A name cannot start with a dash, because ssh would read it as an option.
_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*", re.ASCII)
_IPV6 = re.compile(r"(?i)(?:^|[@\[])(?:(?:[\da-f]{1,4}:){7}|(?:(?:[\da-f]{1,4}:){1,6}|:):)")
_SLOT_KEYS = ("slots", "cpu", "count")
_LIMIT_KEYS = ("max_slots", "slots_max")


@dataclass(frozen=True)
class Host:
    name: str
    slots: int

    def __str__(self) -> str:
        return f"{self.name}:{self.slots}"


# Maps each host to its slot count, in the order given. None means one rank for each of the host's GPUs.
HostList = dict[str, int | None]


def parse_hosts(text: str) -> HostList:
    """Parses a host list such as `a:4,b:4`."""
    return _collect("-H", (("-H", entry) for entry in text.split(",")))


def read_hostfile(path: Path) -> HostList:
    return _parse_lines(str(path), read_text(path, _MAX_HOSTFILE_BYTES))


def discover_hosts(script: Path) -> HostList:
    """Runs a script that prints a hostfile, and returns the hosts that it lists."""
    try:
        result = subprocess.run(
            [script.absolute()], stdin=subprocess.DEVNULL, capture_output=True, timeout=_DISCOVERY_SECONDS
        )
    except OSError as error:
        raise InputError(f"{script}: cannot be run: {error.strerror}. It needs a #! line and `chmod +x`.") from error
    except subprocess.TimeoutExpired as error:
        raise InputError(f"{script}: did not finish in {_DISCOVERY_SECONDS} s.") from error
    if result.returncode:
        raise InputError(f"{script}: ended with status {result.returncode}. {decode_text(result.stderr)}".strip())
    return _parse_lines(f"the output of {script}", decode_text(result.stdout))


def is_local(name: str) -> bool:
    """Returns whether `name` is this machine.

    It does no DNS lookup, so that a dry run is quick. Any other name for this machine still works, through ssh.
    """
    own = socket.gethostname().lower()
    return name.lower() in ("localhost", own, own.partition(".")[0]) or re.fullmatch(r"127(\.\d+){3}", name) is not None


def all_local(hosts: Iterable[Host]) -> bool:
    return all(is_local(host.name) for host in hosts)


def rank_count(hosts: Iterable[Host]) -> int:
    return sum(host.slots for host in hosts)


def assign_ranks(listed: HostList, gpus: dict[str, int], ranks: int | None) -> list[Host]:
    """Fills the hosts in order with up to `ranks` ranks, or fills all their slots if `ranks` is None.

    A host with no slot count gets one slot per GPU. Hosts with neither a slot count nor GPUs share the remaining ranks
    evenly.
    """
    slots = {name: count or gpus.get(name, 0) for name, count in listed.items()}
    open_hosts = [name for name, count in slots.items() if count == 0]
    unplaced = max(0, (ranks or 0) - sum(slots.values()))
    for index, name in enumerate(open_hosts):
        slots[name] = max(1, len(range(index, unplaced, len(open_hosts))))
    hosts = []
    left = ranks or sum(slots.values())
    for name, count in slots.items():
        if left > 0:
            hosts.append(Host(name, min(count, left)))
        left -= count
    return hosts


def describe(hosts: Sequence[Host]) -> str:
    ranks = rank_count(hosts)
    return f"{ranks} rank{'s' * (ranks != 1)} on {','.join(map(str, hosts))}"


def _parse_lines(source: str, text: str) -> HostList:
    lines = enumerate(text.split("\n"), start=1)
    return _collect(source, ((f"{source}, line {number}", line.partition("#")[0]) for number, line in lines))


def _collect(source: str, entries: Iterable[tuple[str, str]]) -> HostList:
    hosts: HostList = {}
    for place, entry in entries:
        if entry.strip():
            name, slots = _parse_entry(place, entry.strip())
            # As in Open MPI, the slots add up if a host is listed more than once.
            hosts[name] = (hosts[name] or 1) + (slots or 1) if name in hosts else slots
    if not hosts:
        raise InputError(f"{source}: names no host.")
    return hosts


def _parse_entry(place: str, entry: str) -> tuple[str, int | None]:
    if _IPV6.search(entry):
        raise InputError(
            f"{place}: {entry[:80]!r} is an IPv6 address, and the ranks reach each other over IPv4 only. "
            "Give the host's IPv4 address, or a name that has one."
        )
    first, *settings = re.sub(r" ?([=:]) ?", r"\1", " ".join(entry.split())).split()
    name, colon, count = first.partition(":")
    if not _NAME.fullmatch(name):
        raise InputError(f"{place}: {name!r} is not a host name. Write `NAME`, `NAME:4` or `NAME slots=4`.")
    counts = [count] if colon else []
    limits: list[str] = []
    for setting in settings:
        key, equals, value = setting.lower().replace("max-", "max_").replace("-max", "_max").partition("=")
        if not equals or key not in _SLOT_KEYS + _LIMIT_KEYS:
            hint = did_you_mean(key, ["slots", "max_slots"])
            raise InputError(f"{place}: {setting!r} is not understood.{hint} Write `NAME:4` or `NAME slots=4`.")
        (counts if key in _SLOT_KEYS else limits).append(value)
    if len(counts) > 1:
        raise InputError(f"{place}: gives the slots of {name} twice. Keep one count.")
    for value in counts + limits:
        if not re.fullmatch(r"0*[1-9][0-9]{0,5}", value):
            raise InputError(f"{place}: the slots of {name} must be a whole number of at least 1, not {value!r}.")
    return name, next(map(int, counts + limits), None)
