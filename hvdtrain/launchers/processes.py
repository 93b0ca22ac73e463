"""Runs a group of processes that stop together, fail together, and leave no stray processes behind."""

import ctypes
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil

from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_DONE, EXIT_STOPPED, InputError

POLL_SECONDS = 0.1
# After one process fails, the others have this long to print their own errors.
_LAST_WORDS_SECONDS = 3
_TERMINATE_SECONDS = 5
# The exit codes of a process that got USR1 before installing its handler. MPICH reports the bare signal number.
_KILLED_BY_STOP_REQUEST = (128 + signal.SIGUSR1, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


class Process(subprocess.Popen[bytes]):
    """A child process that is terminated if this process is killed.

    The child has its own session, so that Ctrl-C reaches only this process.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        stdin: int = subprocess.DEVNULL,
        stdout: int | None = None,
        stderr: int | None = None,
    ) -> None:
        try:
            super().__init__(
                command,
                env=environment,
                bufsize=0,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        except OSError as error:
            raise InputError(f"{command[0]}: cannot be run: {error.strerror}.") from error

    def request_stop(self) -> None:
        # mpirun and srun forward USR1 to the ranks. On TERM or INT, they kill the ranks before a save can finish.
        self.send_signal(signal.SIGUSR1)

    def end(self) -> None:
        self.terminate()


class Orders:
    """Requests to stop or abort the running processes. Signal handlers and threads set them, and `wait_for` acts."""

    def __init__(self) -> None:
        self.stop = False
        self.abort = False

    @contextmanager
    def from_signals(self, stop: Sequence[signal.Signals], abort: Sequence[signal.Signals]) -> Iterator["Orders"]:
        def handle(number: int) -> None:
            self.stop = True
            self.abort |= number in abort

        with handling([*stop, *abort], handle):
            yield self


@contextmanager
def handling(numbers: Sequence[signal.Signals], handle: Callable[[int], None]) -> Iterator[None]:
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers = [number for number in numbers if number != signal.SIGHUP]
    previous = {number: signal.signal(number, lambda received, _: handle(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def wait_for(
    processes: Sequence[Process],
    orders: Orders,
    grace: float = math.inf,
    also_abort: Callable[[], bool] = lambda: False,
) -> int | None:
    """Waits for the processes, and returns their combined exit code.

    Returns None if they were killed, either by an abort or because they had not stopped `grace` seconds after a stop
    request.
    """
    deadline = math.inf
    requests = 0
    next_request = 0.0
    first_failure = None
    while True:
        now = time.monotonic()
        codes = [exit_code_of(process) for process in processes]
        failures = [code for code in codes if code not in (None, EXIT_DONE, EXIT_STOPPED)]
        if failures and first_failure is None:
            first_failure = failures[0]
            deadline = min(deadline, now + _LAST_WORDS_SECONDS)
        if None not in codes or now > deadline or orders.abort or also_abort():
            break
        if orders.stop and now >= next_request:
            # The request is repeated, because ranks that have not started yet miss it.
            for process in processes:
                process.request_stop()
            requests += 1
            deadline = min(deadline, now + grace)
            next_request = now + 2**requests
        time.sleep(POLL_SECONDS)
    end_all(processes)
    if EXIT_BAD_INPUT in failures:
        return EXIT_BAD_INPUT
    if first_failure is not None:
        return EXIT_STOPPED if requests and first_failure in _KILLED_BY_STOP_REQUEST else first_failure
    if None in codes:
        return None
    return EXIT_STOPPED if EXIT_STOPPED in codes else EXIT_DONE


@contextmanager
def no_leftovers() -> Iterator[None]:
    """Kills and reaps every process started in this context when it ends, including orphans.

    Reaping orphans is also required of a process that runs as PID 1.
    """
    us = psutil.Process()
    earlier = set(us.children(recursive=True))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        deadline = time.monotonic() + _TERMINATE_SECONDS  # a process stuck in a driver cannot be killed
        while (leftovers := set(us.children(recursive=True)) - earlier) and time.monotonic() < deadline:
            for process in leftovers:
                with suppress(psutil.Error, ChildProcessError):
                    process.kill()
                    os.waitpid(process.pid, os.WNOHANG)
            time.sleep(POLL_SECONDS)
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def exit_code_of(process: Process) -> int | None:
    code = process.poll()
    return code if code is None or code >= 0 else 128 - code


def end_all(processes: Sequence[Process]) -> None:
    for process in processes:
        process.end()
    deadline = time.monotonic() + _TERMINATE_SECONDS
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
