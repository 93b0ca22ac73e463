"""Horovod's connections to the other ranks, which can be cut and made anew within one process."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


class Mesh:
    def __init__(self) -> None:
        self._others: set[str] | None = None  # the sockets that were open before Horovod started
        self._own: set[str] | None = None  # Gloo's sockets, once Horovod has started

    def connect(self, variables: Mapping[str, str]) -> None:
        """Starts Horovod at the place in the job that `variables` describe."""
        import horovod.tensorflow as hvd

        os.environ.update(variables)
        self._others = {*_open_sockets().values()}
        hvd.init()
        self._own = {*_open_sockets().values()} - self._others

    def disconnect(self) -> None:
        import horovod.tensorflow as hvd

        hvd.shutdown()
        self._others = None
        self._own = None

    def sever(self) -> None:
        """Makes every pending and later collective fail. Any thread may call it.

        Gloo would wait for a frozen peer until its timeout, which must outlast the slowest save, and Horovod has no
        call to abort. When Gloo fails, Horovod aborts NCCL too."""
        others = self._others
        own = self._own
        if others is None:
            return
        for descriptor, name in _open_sockets().items():
            if name not in others and (own is None or name in own):
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                    if connection.family != socket.AF_UNIX:
                        connection.shutdown(socket.SHUT_RDWR)


def _open_sockets() -> dict[int, str]:
    """Returns each socket's unique name, by its descriptor."""
    found = {}
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if (name := str(entry.readlink())).startswith("socket:"):
                found[int(entry.name)] = name
    return found
