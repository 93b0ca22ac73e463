"""Keeps a single-host job's communication off the network, under any launcher.

MPI, Gloo and NCCL have no authentication, and by default each listens on an interface that other machines can reach.
"""

import os
from collections.abc import Mapping

from hvdtrain.cluster.environment import placement
from hvdtrain.cluster.seats import LOOPBACK, own_seat

# For each launcher, the variable that holds the number of ranks on this host.
_LOCAL_SIZES = {"gloo": "HOROVOD_LOCAL_SIZE", "openmpi": "OMPI_COMM_WORLD_LOCAL_SIZE", "pmi": "MPI_LOCALNRANKS"}
_DEFAULTS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "OMPI_MCA_pml": "ob1",  # Open MPI's other messaging layers open their own sockets
    "OMPI_MCA_ess_singleton_isolated": "1",  # otherwise a single process starts a daemon that listens on all interfaces
    # MPICH's two network libraries.
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
}
_TRANSPORTS = "OMPI_MCA_btl"


def keep_to_loopback() -> None:
    """Restricts MPI, Gloo and NCCL to loopback and shared memory if the job is on one host.

    Call it before MPI or Horovod starts. The user's own settings take precedence.
    """
    if not is_on_one_host(os.environ):
        return
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ["HOROVOD_GLOO_IFACE"] = "lo"  # any existing value came from the launcher, not the user
    # Open MPI's TCP transport listens on all interfaces, whichever ones it is told to use. horovodrun sets this
    # variable too, but only to exclude a different transport.
    transports = os.environ.get(_TRANSPORTS) or "^"
    if transports.startswith("^") and not {"vader", "sm"} & {*transports[1:].split(",")}:
        os.environ[_TRANSPORTS] = "self,vader"  # shared memory; Open MPI 5 also accepts the name vader


def is_on_one_host(variables: Mapping[str, str]) -> bool:
    if seat := own_seat(variables):
        return seat.address == LOOPBACK
    place = placement(variables)
    if place is None or place.size == 1:
        return True
    if local_size := variables.get(_LOCAL_SIZES.get(place.launcher, "")):
        return local_size == str(place.size)
    # srun reports the node count of the job step, but an mpirun inside that step may use more nodes.
    is_sruns = place.launcher in ("srun", "pmi") and variables.get("SLURM_STEP_NUM_TASKS") == str(place.size)
    return is_sruns and variables.get("SLURM_STEP_NUM_NODES") == "1"
