"""The TCP connections from every rank to rank 0 or to the launcher. Each end authenticates with the job's token."""

import hmac
import ipaddress
import json
import os
import resource
import select
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from hvdtrain.errors import InputError

_MAX_LINE_BYTES = 2**20
_MAX_TRUSTED_LINE_BYTES = 2**26
_HANDSHAKE_SECONDS = 20


class Link:
    """A connection that carries one JSON object per line."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unread = b""
        self._limit = _MAX_LINE_BYTES
        self._sending = threading.Lock()

    def trust(self) -> None:
        """Allows long messages, and sends short ones at once."""
        self._limit = _MAX_TRUSTED_LINE_BYTES
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, **message: Any) -> None:
        with self._sending, suppress(OSError):  # the receiving side notices a broken link
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        """Reads once and returns the complete messages. Raises OSError if the peer is gone or is not a watchdog."""
        data = self.socket.recv(65536)
        *lines, self._unread = (self._unread + data).split(b"\n")
        if not data or len(self._unread) > self._limit:
            raise ConnectionError
        try:
            return [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError, RecursionError):
            raise ConnectionError from None

    def poll(self, seconds: float) -> Sequence[dict[str, Any] | None]:
        """Waits up to `seconds` for messages. None stands for the end of the connection."""
        waiting = select.poll()
        waiting.register(self.socket, select.POLLIN)
        try:
            return self.receive() if waiting.poll(1000 * seconds) else []
        except OSError:
            return [None]


def proof(token: str, speaker: object) -> str:
    return hmac.new(token.encode(), str(speaker).encode(), "sha256").hexdigest()


def proves(message: dict[str, Any], token: str, speaker: object) -> bool:
    return hmac.compare_digest(ascii(message.get("proof")), ascii(proof(token, speaker)))


def own_interfaces() -> list[str]:
    """Returns this host's IPv4 addresses with their netmasks, except loopback addresses."""
    found = [address for addresses in psutil.net_if_addrs().values() for address in addresses]
    return [
        f"{entry.address}/{entry.netmask or 32}"
        for entry in found
        if entry.family == socket.AF_INET and not entry.address.startswith("127.")
    ]


def routes_to(host: str, its_interfaces: Sequence[str]) -> list[str]:
    """Returns the addresses to try for `host`: those on a network shared with this host, and then its name.

    An address that both hosts have belongs to a local bridge, and is skipped.
    """
    own = [ipaddress.ip_interface(entry) for entry in own_interfaces()]
    theirs = [ipaddress.ip_interface(entry).ip for entry in its_interfaces]
    near = [ip for ip in theirs if any(ip in mine.network for mine in own) and all(ip != mine.ip for mine in own)]
    return [*map(str, near), host]


def listen(address: str, connections: int) -> socket.socket:
    """Returns the watchdog's listening socket, after raising the limit on open files.

    Each connection needs a file descriptor, and a process is usually limited to 1,024.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Open shards may use half of the limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 2 * connections, hard), hard))
    if hard < 2 * connections:
        raise InputError(
            f"rank 0 may open {hard} files, and needs {2 * connections} to watch all ranks. Raise `ulimit -Hn` on "
            f"{socket.gethostname()}."
        )
    port = os.environ.get("HVDTRAIN_WATCHDOG_PORT", "0")
    try:
        return socket.create_server((address, int(port)), backlog=connections)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"the watchdog cannot listen on port {port}: {error}. Change HVDTRAIN_WATCHDOG_PORT."
        ) from error


def dial(addresses: Sequence[str], port: int, token: str, rank: int | str) -> Link | None:
    for address in addresses:
        try:
            link = Link(socket.create_connection((address, port), timeout=_HANDSHAKE_SECONDS))
        except OSError:
            continue
        link.send(rank=rank, proof=proof(token, rank))
        with suppress(OSError):
            if any(proves(answer, token, "hub") for answer in link.receive()):
                link.trust()
                return link
        link.socket.close()
    return None
