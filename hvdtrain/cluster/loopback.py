"""Keeps the ranks of a job on one host off the network, whichever launcher started them.

MPI, Gloo and NCCL authenticate nobody, and by default each listens on an interface that other machines can reach.
"""

import os
from collections.abc import Mapping

from hvdtrain.cluster.environment import placement

# For each launcher, the variable that counts the ranks of this host.
_LOCAL_SIZES = {"gloo": "HOROVOD_LOCAL_SIZE", "openmpi": "OMPI_COMM_WORLD_LOCAL_SIZE", "pmi": "MPI_LOCALNRANKS"}
_DEFAULTS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "OMPI_MCA_pml": "ob1",  # the other layers open sockets of their own
    "OMPI_MCA_ess_singleton_isolated": "1",  # or a lone process starts a daemon, which listens everywhere
    # MPICH's two network libraries.
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
}
_TRANSPORTS = "OMPI_MCA_btl"


def keep_to_loopback() -> None:
    """Does nothing in a job on several hosts. Call it before MPI or Horovod starts. The user's own settings stand."""
    if not is_on_one_host(os.environ):
        return
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ["HOROVOD_GLOO_IFACE"] = "lo"  # the launcher's choice, and not the user's
    # Open MPI's TCP transport listens everywhere, whichever interfaces it is given. horovodrun only excludes another.
    transports = os.environ.get(_TRANSPORTS) or "^"
    if transports.startswith("^") and not {"vader", "sm"} & {*transports[1:].split(",")}:
        os.environ[_TRANSPORTS] = "self,vader"  # shared memory, under a name that Open MPI 5 knows too


def is_on_one_host(variables: Mapping[str, str]) -> bool:
    place = placement(variables)
    if place is None or place.size == 1:
        return True
    if local_size := variables.get(_LOCAL_SIZES.get(place.launcher, "")):
        return local_size == str(place.size)
    # srun says it for the step. An mpirun within a step may reach further.
    is_sruns = place.launcher in ("srun", "pmi") and variables.get("SLURM_STEP_NUM_TASKS") == str(place.size)
    return is_sruns and variables.get("SLURM_STEP_NUM_NODES") == "1"
