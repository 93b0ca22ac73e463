"""Ports for servers that bind them later, or again after an outage."""

import itertools
import os
import socket
from contextlib import suppress

# Linux gives ports from 32768 up to any outgoing connection, so one of those may be gone before its server starts.
_FIRST = 12_000
_PER_WORKER = 500
_WORKERS = 40
_start = _FIRST + _PER_WORKER * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % _WORKERS)
_own = itertools.cycle(range(_start, _start + _PER_WORKER))


def free_port():
    for port in itertools.islice(_own, _PER_WORKER):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"all {_PER_WORKER} ports from {_start} are taken")
