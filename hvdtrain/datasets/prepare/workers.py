"""Runs independent tasks on this host's cores."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

from loky import ProcessPoolExecutor

from hvdtrain.errors import HvdtrainError

# Takes a function, its tasks, and a callback to call as each task ends. Returns the results in the order of the tasks.
RunTasks = Callable[[Callable[[Any], Any], Sequence[Any], Callable[[], None]], list[Any]]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def local_workers(count: int) -> Iterator[RunTasks]:
    # loky is used because it does not fork its workers, and forking is unsafe once TensorFlow or MPI has started
    # threads. Its workers also do not run the user's script again, as multiprocessing's workers would.
    pool = ProcessPoolExecutor(count, initializer=_follow_parent, initargs=(os.getpid(),)) if count > 1 else None
    # loky gives this warning when it replaces a worker whose memory has grown.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")

    def run(function: Callable[[Any], Any], tasks: Sequence[Any], on_done: Callable[[], None]) -> list[Any]:
        results = []
        try:
            for result in pool.map(function, tasks) if pool else map(function, tasks):
                results.append(result)
                on_done()
        except BrokenProcessPool as error:
            raise HvdtrainError(
                "a worker was killed, most likely for lack of memory. Run the command again with fewer --workers: "
                "it continues where it stopped."
            ) from error
        return results

    try:
        yield run
    finally:
        if pool:
            pool.shutdown(kill_workers=True)


def _follow_parent(parent: int) -> None:
    """Makes this worker ignore Ctrl-C, which the parent handles, and exit when the parent ends or is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
