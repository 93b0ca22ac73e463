"""Supervises a job: stops it after a save, restarts it after failures, and moves it to other hosts."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hvdtrain.errors import (
    ERROR_PREFIX,
    EXIT_BAD_INPUT,
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_STOPPED,
    HvdtrainError,
    InputError,
)
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.coordinator import Coordinator
from hvdtrain.launchers.hosts import Host, all_local, describe, rank_count
from hvdtrain.launchers.processes import POLL_SECONDS, Orders, Process, handling, no_leftovers, wait_for
from hvdtrain.launchers.relay import Relay
from hvdtrain.launchers.roster import HostWatch, Roster
from hvdtrain.launchers.slurm import srun_command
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


@dataclass(frozen=True)
class Job:
    program: Sequence[str]
    transport: Transport
    uses_srun: bool
    began: float | None = None  # by the monotonic clock, if before the ranks were started

    def command(self, hosts: Sequence[Host]) -> list[str]:
        if self.uses_srun:
            return srun_command(self.transport, rank_count(hosts), self.program)
        return self.transport.command(hosts, self.program)


def supervise(job: Job, hosts: list[Host], roster: Roster, policy: Policy) -> int:
    """Runs the job on the hosts, restarting it as needed, and returns the final exit code."""
    failures = 0
    with Orders().from_signals(stop=STOP_SIGNALS, abort=[signal.SIGQUIT]) as orders:
        while True:
            code, moving = _run_once(job, hosts, roster, policy, orders)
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
            job = replace(job, began=None)  # the run's accounts take the pause as downtime
            say(f"Resuming with {describe(hosts)}")


def _run_once(job: Job, hosts: list[Host], roster: Roster, policy: Policy, orders: Orders) -> tuple[int, bool]:
    """Returns the exit code, and whether the job has stopped only to move to other hosts."""
    grace = policy.grace
    moving = False
    with Relay() as errors, no_leftovers():
        # A single local process writes directly to the terminal, so that its progress bar works.
        stderr = None if rank_count(hosts) == 1 and all_local(hosts) else errors.pipe
        if not job.uses_srun and job.transport.uses_gloo(hosts):
            os.environ.update(job.transport.nccl_settings())
            watch = HostWatch(roster, policy.host_poll) if roster.min_ranks else None
            hosts = [Host("localhost", rank_count(hosts))] if all_local(hosts) and not watch else hosts
            coordinator = Coordinator(hosts, job.transport, job.program, watch, stderr, job.began)
            code = coordinator.run(orders, grace)
            moving = code == EXIT_STOPPED and coordinator.must_move
        else:
            code = wait_for([Process(job.command(hosts), stderr=stderr)], orders, grace, also_abort=errors.is_overdue)
    if code is None and not errors.first_error:
        cause = "on QUIT" if orders.abort else f"because it had not stopped after --grace {grace:g} s"
        say(f"{ERROR_PREFIX}the job was killed {cause}. Steps since its last checkpoint, if any, are lost.")
    if code not in (EXIT_DONE, EXIT_STOPPED) and errors.lines_since_error > _LINES_THAT_BURY_AN_ERROR:
        say(f"{ERROR_PREFIX}{errors.first_error}")
    return EXIT_FAILED if code is None else code, moving


@contextmanager
def exiting_on_stop_signals() -> Iterator[None]:
    """Exits at once on a stop signal. This is for the time before the ranks start, when there is nothing to save.

    Without a handler, a process that runs as PID 1 would ignore these signals.
    """

    with handling(STOP_SIGNALS, lambda _: sys.exit(EXIT_STOPPED)):
        yield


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
