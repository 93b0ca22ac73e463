"""Records TERM, INT and USR1 so that the training loop can stop cleanly.

This module imports little, so that its handlers can be installed before any slow import.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hvdtrain.errors import EXIT_STOPPED, HvdtrainError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_received: list[str] = []


def received_signal(apart_from: signal.Signals | None = None) -> str | None:
    return next((name for name in _received if signal.Signals[name] != apart_from), None)


def has_received(number: signal.Signals) -> bool:
    return number.name in _received


@contextmanager
def shielding_children() -> Iterator[None]:
    """Blocks stop signals, so that child processes started in this context inherit the blocked mask.

    Launchers signal every process of a rank, but the rank needs its helper processes until it has stopped.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def deferring_stop_signals() -> Iterator[None]:
    """Lets a run that was started from the Python API save before a stop signal takes effect.

    After the save, the signal ends the caller too, so that a loop over several runs does not continue. Ctrl-C raises
    KeyboardInterrupt, and the other signals raise SystemExit.
    """
    with noting_stop_signals():
        try:
            yield
        except HvdtrainError as error:
            if error.exit_code != EXIT_STOPPED or not _received:
                raise
        pass_on(received_signal())


def pass_on(reason: str | None) -> None:
    """Raises KeyboardInterrupt or SystemExit if `reason` is the name of a stop signal."""
    if reason == signal.SIGINT.name:
        raise KeyboardInterrupt
    if reason in [number.name for number in STOP_SIGNALS]:
        raise SystemExit(EXIT_STOPPED)


@contextmanager
def noting_stop_signals(then_ignore: bool = False) -> Iterator[None]:
    """Records stop signals for `received_signal` instead of letting them end the process.

    With `then_ignore`, the signals are ignored after the context ends. That suits a process that is about to exit,
    where a late signal must not replace the exit code.
    """

    def note(number: int, frame: object) -> None:
        _received.append(signal.Signals(number).name)

    is_allowed = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS if is_allowed}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_IGN if then_ignore else handler)
        _received.clear()
