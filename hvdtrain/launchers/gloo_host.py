"""Runs one host's ranks of a Gloo job that has no coordinator, and finds the interface for Gloo."""

import math
import os
import socket
from dataclasses import dataclass

import psutil

from hvdtrain.errors import InputError
from hvdtrain.launchers.processes import Orders, Process, no_leftovers, wait_for
from hvdtrain.launchers.rendezvous import rank_variables, store_variables


@dataclass(frozen=True)
class Share:
    slots: list[int]  # the number of ranks on each host
    index: int  # this host's position in `slots`
    store_address: str
    store_port: int
    interface: str | None  # None selects the interface that routes to the rendezvous store
    program: list[str]
    environment: dict[str, str]


class _Rank(Process):
    def end(self) -> None:
        self.kill()  # TERM would make the rank try to save, which needs peers that are already gone


def run_share(share: Share, orders: Orders, grace: float = math.inf, stderr: int | None = None) -> int | None:
    """Runs this host's ranks, and returns their exit code as `wait_for` reports it."""
    common = os.environ | share.environment | gloo_variables(share.store_address, share.interface)
    common |= store_variables(share.store_address, share.store_port)
    hosts = [index for index, count in enumerate(share.slots) for _ in range(count)]
    own = [place for host, place in zip(hosts, rank_variables(hosts), strict=True) if host == share.index]
    with no_leftovers():
        return wait_for([_Rank(share.program, common | place, stderr=stderr) for place in own], orders, grace)


def gloo_variables(store_address: str, interface: str | None) -> dict[str, str]:
    interface = interface or _interface_towards(store_address)
    return {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "gloo", "HOROVOD_GLOO_IFACE": interface}


def address_towards(peer: str) -> str:
    """Returns this machine's address on the route to `peer`, without sending any packets."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
            route.connect((peer, 1))
            return str(route.getsockname()[0])
    except OSError as error:
        raise InputError(f"{socket.gethostname()} has no IPv4 route to {peer}: {error.strerror}.") from error


def _interface_towards(peer: str) -> str:
    own = address_towards(peer)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == own for entry in entries)), "lo")
