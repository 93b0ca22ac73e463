"""Decides which hosts a job runs on, at its start and whenever hosts come or go."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from hvdtrain.errors import InputError
from hvdtrain.install.gpus import nvidia_gpu_count
from hvdtrain.launchers.hosts import Host, HostList, assign_ranks, rank_count
from hvdtrain.launchers.survey import MISSING, Facts, Refusal
from hvdtrain.terminal import warn


@dataclass
class Roster:
    list_hosts: Callable[[], HostList]
    survey: Callable[[Collection[str]], dict[str, Facts | Refusal]]
    ranks: int | None = None  # None uses every slot
    min_ranks: int | None = None  # None requires every listed host
    use_gpus: bool = True
    facts: dict[str, Facts] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def choose(self, previous: Sequence[Host] = (), running: bool = False) -> list[Host]:
        """Returns the hosts that respond, with the `previous` hosts first because they hold the checkpoints.

        If `running` is True, the previous hosts are still running the job, and are not surveyed again.
        """
        listed = self.list_hosts()
        kept = [host.name for host in previous if host.name in listed]
        listed = {name: listed[name] for name in [*kept, *listed]}
        refusals = self._admit([name for name in listed if not (running and name in kept)])
        reasons = [f"{name}: {refusal.reason}" for name, refusal in refusals.items()]
        if refusals and self.min_ranks is None:
            raise InputError("\n".join(reasons))
        usable = {name: slots for name, slots in listed.items() if name not in refusals}
        gpus = {name: self.facts[name].gpus for name in usable} if self.use_gpus else {}
        hosts = assign_ranks(usable, gpus, self.ranks)
        self._require_enough(hosts, reasons)
        for reason in reasons:
            self._warn_once(f"going on without {reason}")
        for host in hosts:
            if host.slots > 1 and (problem := self.facts[host.name].shared_memory_problem()):
                self._warn_once(f"{host.name}: {problem}")
        return hosts

    def guess(self) -> list[Host]:
        """Assigns ranks without contacting any host, by assuming that each host is like this machine."""
        listed = self.list_hosts()
        hosts = assign_ranks(listed, dict.fromkeys(listed, nvidia_gpu_count() if self.use_gpus else 0), self.ranks)
        self._require_enough(hosts)
        return hosts

    def _require_enough(self, hosts: Sequence[Host], reasons: Sequence[str] = ()) -> None:
        flag, needed = ("--min_np", self.min_ranks) if self.min_ranks else ("-np", self.ranks or 1)
        if rank_count(hosts) < needed:
            shortage = f"{flag} asks for {needed} ranks, and the hosts have {rank_count(hosts)} slots."
            raise InputError("\n".join([f"{shortage} Lower {flag}, or add hosts or slots (NAME:SLOTS).", *reasons]))

    def _admit(self, names: Collection[str]) -> dict[str, Refusal]:
        refusals = {}
        for name, answer in self.survey(names).items():
            if isinstance(answer, Refusal):
                refusals[name] = answer
                continue
            first_name, first = next(iter(self.facts.items()), (name, answer))
            if answer.versions["horovod"] == MISSING and len(names) > 1:
                refusals[name] = Refusal("has no Horovod. Run `hvdtrain setup` there.")
            elif differences := answer.differences(first):
                refusals[name] = Refusal(f"differs from {first_name}: {differences}. Install the same on both.")
            else:
                self.facts[name] = answer
        return refusals

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


class HostWatch:
    """Asks the roster for a running job's hosts at intervals, in the background because a survey can be slow."""

    def __init__(self, roster: Roster, seconds: float) -> None:
        self._roster = roster
        self._seconds = seconds
        self._asked = time.monotonic()
        self._thread: threading.Thread | None = None
        self._answers: list[list[Host]] = []

    def news(self, running: Sequence[Host]) -> list[Host] | None:
        """Returns the hosts that the job should have, if an answer has come since the last call."""
        if self._answers:
            return self._answers.pop()
        if time.monotonic() - self._asked >= self._seconds and not (self._thread and self._thread.is_alive()):
            self._asked = time.monotonic()
            self._thread = threading.Thread(target=self._ask, args=[list(running)], daemon=True)
            self._thread.start()
        return None

    def _ask(self, running: list[Host]) -> None:
        # A broken hostfile, or one with too few hosts, must not interrupt a running job.
        with suppress(InputError):
            self._answers.append(self._roster.choose(running, running=True))
