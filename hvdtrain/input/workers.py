"""Runs a loader's tasks in worker processes, so that they do not compete with the training loop for the GIL.

The standard process pools are not used, because they import the user's script again. If that script has no `__main__`
guard, this starts another training run."""

import os
import pickle
import queue
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import cloudpickle

from hvdtrain.errors import HvdtrainError
from hvdtrain.input.loader import Loader, Task
from hvdtrain.signals import shielding_children

_NICENESS = 5  # the threads that feed the GPU come first


class Workers:
    def __init__(self, loader: Loader, count: int, in_processes: bool) -> None:
        """Starts `count` workers: processes if `in_processes`, and threads otherwise.

        Threads start at once and need no memory of their own, but cannot use more than a few cores."""
        self._loader = loader
        self._threads = ThreadPoolExecutor(count, "input")
        self._processes = [_start(loader) for _ in range(count)] if in_processes else []
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        for _, connection in self._processes:
            with suppress(OSError):  # if the worker has died, its first task will report that
                connection.send_bytes(cloudpickle.dumps(loader))  # cloudpickle can send a notebook's functions too
            self._idle.put(connection)

    def submit(self, task: Task) -> Future[None]:
        return self._threads.submit(self._delegate if self._processes else self._loader.load, task)

    def close(self) -> None:
        for process, _ in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process, connection in self._processes:
            connection.close()
            process.wait()

    def _delegate(self, task: Task) -> None:
        self._loader.leave_phases_before(task.phase)
        connection = self._idle.get()
        try:
            connection.send_bytes(pickle.dumps(task, protocol=5))  # `send` would set up a pickler and copy arrays
            error = connection.recv()
        except (EOFError, OSError):
            raise HvdtrainError(
                "an input worker has died, most likely killed for lack of memory. Lower --cache_gb or --input_workers."
            ) from None
        finally:
            self._idle.put(connection)
        if error:
            raise error


def _start(loader: Loader) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with shielding_children(), theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *loader.descriptors()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
    return process, ours


def _serve(connection: Connection) -> None:
    os.nice(_NICENESS)
    with suppress(EOFError, ConnectionError):  # the rank has ended
        loader = connection.recv()
        while True:
            task = connection.recv()
            try:
                loader.load(task)
            except Exception as error:
                connection.send(error)
            else:
                connection.send(None)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
