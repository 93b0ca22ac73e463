"""Runs one host's ranks of a Gloo job.

As a program, this module reads its `Share` from the first line of standard input. Each further line asks the ranks to
save and stop. The end of the input kills the ranks, so that they never outlive the connection to the launcher.
"""

import json
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import psutil

from hvdtrain.errors import ERROR_PREFIX, EXIT_FAILED, HvdtrainError, InputError
from hvdtrain.launchers.processes import Orders, Process, no_leftovers, wait_for
from hvdtrain.terminal import say


@dataclass(frozen=True)
class Share:
    slots: list[int]  # the number of ranks on each host
    index: int  # this host's position in `slots`
    store_address: str
    store_port: int
    interface: str | None  # None selects the interface that routes to the rendezvous store
    program: list[str]
    environment: dict[str, str]

    def to_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"


class _Rank(Process):
    def end(self) -> None:
        self.kill()  # TERM would make the rank try to save, which needs peers that are already gone


def run_share(share: Share, orders: Orders, grace: float = math.inf, stderr: int | None = None) -> int | None:
    """Runs this host's ranks, and returns their exit code as `wait_for` reports it."""
    common = {
        **os.environ,
        **share.environment,
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": share.store_address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(share.store_port),
        "HOROVOD_GLOO_IFACE": share.interface or _interface_towards(share.store_address),
    }
    with no_leftovers():
        ranks = [
            _Rank(share.program, common | rank_variables(share.slots, share.index, local_rank), stderr=stderr)
            for local_rank in range(share.slots[share.index])
        ]
        return wait_for(ranks, orders, grace)


def rank_variables(slots: Sequence[int], index: int, local_rank: int) -> dict[str, str]:
    """Returns the variables that tell Horovod a rank's position in the job.

    A rank's cross group consists of the ranks that have the same local rank on all hosts.
    """
    cross = [host for host, count in enumerate(slots) if count > local_rank]
    place = {
        "HOSTNAME": f"host{index}",
        "RANK": sum(slots[:index]) + local_rank,
        "SIZE": sum(slots),
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": slots[index],
        "CROSS_RANK": cross.index(index),
        "CROSS_SIZE": len(cross),
    }
    return {f"HOROVOD_{name}": str(value) for name, value in place.items()}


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


def _follow_launcher(orders: Orders) -> None:
    while os.read(sys.stdin.fileno(), 1):
        orders.stop = True
    orders.abort = True


def main() -> int:
    # Read without buffering, so that a stop request right after the first line is left for the thread to read.
    share = Share(**json.loads(os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False).readline()))
    with Orders().from_signals(stop=[signal.SIGUSR1], abort=[signal.SIGTERM, signal.SIGHUP]) as orders:
        threading.Thread(target=_follow_launcher, args=[orders], daemon=True).start()
        try:
            code = run_share(share, orders)
        except HvdtrainError as error:
            say(f"{ERROR_PREFIX}{error}")
            return error.exit_code
    return EXIT_FAILED if code is None else code


if __name__ == "__main__":
    sys.exit(main())
