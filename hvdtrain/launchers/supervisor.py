"""Supervises a job: stops it after a save, restarts it after failures, and moves it to other hosts."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from hvdtrain.errors import (
    ERROR_PREFIX,
    EXIT_BAD_INPUT,
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_STOPPED,
    HvdtrainError,
    InputError,
)
from hvdtrain.launchers.hosts import Host, all_local, describe, rank_count
from hvdtrain.launchers.processes import POLL_SECONDS, Orders, Process, handling, no_leftovers, wait_for
from hvdtrain.launchers.relay import Relay
from hvdtrain.launchers.roster import Roster
from hvdtrain.terminal import say, warn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
# Long enough for the previous attempt's ranks on other hosts to exit and release the run folder.
_RESTART_PAUSE_SECONDS = 5
_LINES_THAT_BURY_AN_ERROR = 5


@dataclass(frozen=True)
class Policy:
    restarts: int
    grace: float
    host_poll: float
    host_wait: float


def supervise(command: Callable[[list[Host]], list[str]], hosts: list[Host], roster: Roster, policy: Policy) -> int:
    """Runs `command(hosts)`, restarting it as needed, and returns the final exit code."""
    failures = 0
    with Orders().from_signals(stop=STOP_SIGNALS, abort=[signal.SIGQUIT]) as orders:
        while True:
            with _watching_hosts(roster, hosts, policy.host_poll) as hosts_changed:
                # A single local process writes directly to the terminal, so that its progress bar works.
                alone = rank_count(hosts) == 1 and all_local(hosts)
                code = _run_once(command(hosts), orders, policy.grace, hosts_changed.is_set, relay=not alone)
            moving = code == EXIT_STOPPED and hosts_changed.is_set()
            if orders.stop or (code in (EXIT_DONE, EXIT_BAD_INPUT, EXIT_STOPPED) and not moving):
                return code
            if not moving:
                if failures == policy.restarts:
                    return code
                failures += 1
                warn(f"the job failed with status {code}. Restart {failures} of {policy.restarts} follows.")
                _pause(_RESTART_PAUSE_SECONDS, orders)
            hosts = _wait_for_hosts(roster, hosts, policy, orders)
            if orders.stop:
                return EXIT_STOPPED
            say(f"Resuming with {describe(hosts)}")


def _run_once(command: Sequence[str], orders: Orders, grace: float, also_stop: Callable[[], bool], relay: bool) -> int:
    with Relay() as errors, no_leftovers():
        job = Process(command, stderr=errors.pipe if relay else None)
        code = wait_for([job], orders, grace, also_stop, errors.is_overdue)
    if code is None and not errors.first_error:
        cause = "on QUIT" if orders.abort else f"because it had not stopped after --grace {grace:g} s"
        say(f"{ERROR_PREFIX}the job was killed {cause}. Steps since its last checkpoint, if any, are lost.")
    if code not in (EXIT_DONE, EXIT_STOPPED) and errors.lines_since_error > _LINES_THAT_BURY_AN_ERROR:
        say(f"{ERROR_PREFIX}{errors.first_error}")
    return EXIT_FAILED if code is None else code


@contextmanager
def exiting_on_stop_signals() -> Iterator[None]:
    """Exits at once on a stop signal. This is for the time before the ranks start, when there is nothing to save.

    Without a handler, a process that runs as PID 1 would ignore these signals.
    """

    with handling(STOP_SIGNALS, lambda _: sys.exit(EXIT_STOPPED)):
        yield


@contextmanager
def _watching_hosts(roster: Roster, hosts: list[Host], seconds: float) -> Iterator[threading.Event]:
    changed = threading.Event()
    finished = threading.Event()

    def watch() -> None:
        while not (changed.is_set() or finished.wait(seconds)):
            # A broken hostfile, or one with too few hosts, must not interrupt a running job.
            with suppress(InputError):
                if (chosen := roster.choose(hosts, running=True)) != hosts and not finished.is_set():
                    say(f"The hosts have changed. Saving, to go on with {describe(chosen)}")
                    changed.set()

    if roster.min_ranks:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield changed
    finally:
        finished.set()


def _wait_for_hosts(roster: Roster, previous: list[Host], policy: Policy, orders: Orders) -> list[Host]:
    deadline = time.monotonic() + policy.host_wait
    told = False
    while not orders.stop:
        try:
            return roster.choose(previous)
        except InputError as error:
            if time.monotonic() >= deadline:
                raise HvdtrainError(f"the job cannot resume: {error}") from error
            if not told:
                warn(f"waiting up to {policy.host_wait:g} s for hosts: {error}")
            told = True
            _pause(min(policy.host_poll, deadline - time.monotonic()), orders)
    return previous


def _pause(seconds: float, orders: Orders) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end and not orders.stop:
        time.sleep(POLL_SECONDS)
