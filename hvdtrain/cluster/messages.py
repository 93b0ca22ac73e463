"""Sends Python objects between ranks, with mpi4py under MPI and with Horovod's collectives under Gloo."""

import time
from typing import Any, Protocol

from hvdtrain.cluster.bridges import keep_mpi_off_bridges


class Messages(Protocol):
    def allgather(self, value: Any) -> list[Any]: ...

    def broadcast(self, value: Any, root: int) -> Any: ...


class Alone:
    def allgather(self, value: Any) -> list[Any]:
        return [value]

    def broadcast(self, value: Any, root: int) -> Any:
        return value


class OverMpi:
    def __init__(self) -> None:
        keep_mpi_off_bridges()
        from mpi4py import MPI
        from mpi4py.util import pkl5

        self._world = pkl5.Intracomm(MPI.COMM_WORLD.Dup())  # pkl5 lifts the 2 GiB limit on a message

    def allgather(self, value: Any) -> list[Any]:
        self._wait_for_all()
        return self._world.allgather(value)

    def broadcast(self, value: Any, root: int) -> Any:
        self._wait_for_all()
        return self._world.bcast(value, root)

    def _wait_for_all(self) -> None:
        """Waits for all ranks by polling. A blocking MPI call would spin on a core that the slowest rank could use."""
        arrival = self._world.Ibarrier()
        while not arrival.Test():
            time.sleep(0.001)


class OverGloo:
    """Sends messages with Horovod, because under Gloo mpi4py sees every process as rank 0 of 1."""

    def allgather(self, value: Any) -> list[Any]:
        import horovod.tensorflow as hvd
        import tensorflow as tf

        with tf.device("/CPU:0"):
            return hvd.allgather_object(value, name="gathered")

    def broadcast(self, value: Any, root: int) -> Any:
        import horovod.tensorflow as hvd
        import tensorflow as tf

        with tf.device("/CPU:0"):
            return hvd.broadcast_object(value, root, name="broadcast")
