"""Turns TERM, INT and USR1 into a note that training reads. Light, so that it is in place before any slow import."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hvdtrain.errors import EXIT_STOPPED, HvdtrainError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_received: list[str] = []


def received_signal() -> str | None:
    return _received[0] if _received else None


@contextmanager
def shielding_children() -> Iterator[None]:
    """Launchers signal every process of a rank, which needs its helpers until it has stopped. The mask is inherited."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def deferring_stop_signals() -> Iterator[None]:
    """For a call from Python. A signal first lets the run save, and then ends the caller too, so that a loop over runs
    does not go on: Ctrl-C as KeyboardInterrupt, and the others as SystemExit."""
    with noting_stop_signals():
        try:
            yield
        except HvdtrainError as error:
            if error.exit_code != EXIT_STOPPED or not _received:
                raise
        pass_on(received_signal())


def pass_on(reason: str | None) -> None:
    """Raises if `reason` is the name of a stop signal."""
    if reason == signal.SIGINT.name:
        raise KeyboardInterrupt
    if reason in [number.name for number in STOP_SIGNALS]:
        raise SystemExit(EXIT_STOPPED)


@contextmanager
def noting_stop_signals(then_ignore: bool = False) -> Iterator[None]:
    """`then_ignore` is for a process that is about to exit, whose exit code a late signal must not replace."""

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
