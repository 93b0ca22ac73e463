"""Keeps Open MPI off the bridges of containers and virtual machines, whichever launcher started this rank.

A bridge has the same address on every host. Through it, a rank reaches its own host instead of its peer, and hangs.
"""

import os
import re
import socket

from hvdtrain.install.mpi import open_mpi_interfaces

_AVOIDED = "OMPI_MCA_btl_tcp_if_exclude"
_BRIDGE = re.compile(r"docker\d+|br-[0-9a-f]{12}|podman\d+|virbr\d+")


def keep_mpi_off_bridges() -> None:
    """Call before MPI starts. A list of interfaces to use stands as it is; one of those to avoid grows."""
    bridges = [name for _, name in socket.if_nameindex() if _BRIDGE.fullmatch(name)]
    if bridges and (lists := open_mpi_interfaces("btl")) and not lists["include"]:
        os.environ[_AVOIDED] = ",".join(filter(None, [lists["exclude"], *bridges]))
