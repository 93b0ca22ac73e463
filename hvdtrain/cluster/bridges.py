"""Stops Open MPI from using the network bridges of containers and virtual machines, under any launcher.

A bridge has the same address on every host. A rank that uses it reaches its own host instead of its peer, and hangs.
"""

import os
import re
import socket

from hvdtrain.install.mpi import open_mpi_interfaces

_AVOIDED = "OMPI_MCA_btl_tcp_if_exclude"
_BRIDGE = re.compile(r"docker\d+|br-[0-9a-f]{12}|podman\d+|virbr\d+")


def keep_mpi_off_bridges() -> None:
    """Adds this host's bridges to the interfaces that Open MPI excludes. Call it before MPI starts.

    If Open MPI already has a list of interfaces to include, nothing changes.
    """
    bridges = [name for _, name in socket.if_nameindex() if _BRIDGE.fullmatch(name)]
    if bridges and (lists := open_mpi_interfaces("btl")) and not lists["include"]:
        os.environ[_AVOIDED] = ",".join(filter(None, [lists["exclude"], *bridges]))
