"""Finds out which transport NCCL uses for gradients. NCCL falls back to TCP silently, and only its log shows that."""

import os
import queue
import re
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_LINK = re.compile(r"Channel \S+ : .* via (?:(P2P|SHM)/|NET/([^/]+)/\d+(.*))")
_DEVICES = re.compile(r"NET/(Socket|IB) : Using (.*)")
_PROVIDER = re.compile(r"NET/OFI Selected provider is (\w+)", re.IGNORECASE)
_NAMES = {"P2P": "GPU to GPU", "SHM": "shared memory", "Socket": "TCP", "IB": "InfiniBand"}
_PROVIDER_NAMES = {"efa": "EFA", "tcp": "TCP (libfabric)"}
_CAUGHT_UP = "hvdtrain has read this far\n"
_CATCH_UP_SECONDS = 10
_RDMA_DEVICES = Path("/sys/class/infiniband")
_REMEDIES = {
    "efa": "EFA needs AWS's plugin for NCCL, which the image has with VARIANT=efa, and its devices in the container",
    "other": "InfiniBand and RoCE need libibverbs, and /dev/infiniband in the container",
}


@dataclass(frozen=True)
class Route:
    """The transports that one rank uses."""

    within_host: frozenset[str] = frozenset()
    networks: frozenset[str] = frozenset()
    idle_adapter: str | None = None  # a key of _REMEDIES, set if TCP is used although a faster adapter exists

    def __str__(self) -> str:
        places = [(self.within_host, "within a host"), (self.networks, "between hosts")]
        return ", ".join(f"{' and '.join(sorted(links))} {place}" for links, place in places if links)


class NcclLog:
    """Reads NCCL's log through a pipe, and forwards the lines that the user's NCCL_DEBUG would have shown."""

    def __init__(self) -> None:
        self._shows_all = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "ABORT", "TRACE")
        self._kept: dict[str, None] = {}
        self._answers: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
        source, self._pipe = os.pipe()
        if not self._shows_all:
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT")  # INIT adds no per-step log lines
        # /proc/self is resolved here, because in a child that inherits the variable it would name a different file.
        os.environ["NCCL_DEBUG_FILE"] = f"{Path('/proc/self').resolve()}/fd/{self._pipe}"
        threading.Thread(target=self._read, args=[source], name="nccl-log", daemon=True).start()

    def route(self) -> Route:
        """Returns this rank's transports. Call it after an allreduce, because NCCL connects during the first one."""
        os.write(self._pipe, _CAUGHT_UP.encode())
        try:
            return route_in(self._answers.get(timeout=_CATCH_UP_SECONDS))
        except queue.Empty:
            return Route()

    def _read(self, source: int) -> None:
        with os.fdopen(source, errors="replace") as lines:
            for line in lines:
                if line.endswith(_CAUGHT_UP):
                    self._answers.put(list(self._kept))
                    continue
                if any(pattern.search(line) for pattern in (_LINK, _DEVICES, _PROVIDER)):
                    self._kept[line] = None
                if self._shows_all or " NCCL WARN " in line:
                    with suppress(OSError, ValueError):  # if this thread died, NCCL would block on a full pipe
                        sys.stderr.write(line)
                        sys.stderr.flush()


def listen_to_nccl() -> NcclLog | None:
    """Starts capturing NCCL's log, unless the user has set a log file. Call it before NCCL starts."""
    return None if os.environ.get("NCCL_DEBUG_FILE") else NcclLog()


def route_in(log: Iterable[str]) -> Route:
    text = "".join(log)
    links = _LINK.findall(text)
    networks = {_network_name(name, text) + " with GPUDirect" * ("GDRDMA" in rest) for _, name, rest in links if name}
    chose_tcp = os.environ.get("NCCL_IB_DISABLE") == "1" or os.environ.get("NCCL_NET", "").lower() == "socket"
    fell_back = not chose_tcp and any(name.startswith("TCP") for name in networks)
    within_host = frozenset(_NAMES[kind] for kind, _, _ in links if kind)
    return Route(within_host, frozenset(networks), _fast_adapter() if fell_back else None)


def describe_routes(routes: Sequence[Route]) -> str:
    """Describes the transports of all ranks. Returns an empty string if NCCL logged none."""
    within_host = frozenset(link for route in routes for link in route.within_host)
    return str(Route(within_host, frozenset(link for route in routes for link in route.networks)))


def fallback_warning(routes: Sequence[Route], hosts: Sequence[str]) -> str | None:
    """Returns a warning if NCCL uses TCP between hosts although a faster adapter exists.

    `routes` and `hosts` have one entry per rank. Ranks that share a GPU only pretend to be on separate hosts, so they
    cause no warning.
    """
    idle = {host: route.idle_adapter for host, route in zip(hosts, routes, strict=True) if route.idle_adapter}
    if not idle or len(set(hosts)) == 1:
        return None
    (host, adapter), *others = idle.items()
    return (
        f"NCCL uses TCP, although {host}{f' (like {len(others)} more)' if others else ''} has a faster adapter. "
        f"{_REMEDIES[adapter]}. NCCL_DEBUG=INFO shows why it was passed over."
    )


def _network_name(network: str, log: str) -> str:
    if network not in _NAMES:  # the network comes from an NCCL plugin
        provider = _PROVIDER.search(log)
        return _PROVIDER_NAMES.get(provider[1], f"{network} ({provider[1]})") if provider else network
    listing = dict(_DEVICES.findall(log)).get(network, "")
    devices = ", ".join(dict.fromkeys(re.findall(r"\[\d+\]([^:\s]+):", listing)))
    name = "RoCE" if "/RoCE" in listing else _NAMES[network]
    return f"{name} ({devices})" if devices else name


def _fast_adapter() -> str | None:
    for state in sorted(_RDMA_DEVICES.glob("*/ports/*/state")):
        with suppress(OSError):
            if "ACTIVE" in state.read_text():
                return "efa" if (state.parents[2] / "device" / "driver").resolve().name == "efa" else "other"
    return None
