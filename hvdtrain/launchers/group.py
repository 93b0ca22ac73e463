"""Decides which ranks form the job as ranks fail, leave and join, and when the job is over.

Only this one process decides, so two parts of a job can never both go on."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from hvdtrain.cluster.hub import Hub
from hvdtrain.cluster.monitor import Monitor, Patience, Verdict, disappearance
from hvdtrain.cluster.pulse import Beat
from hvdtrain.cluster.seats import SILENCE_SECONDS, Place
from hvdtrain.errors import EXIT_DONE
from hvdtrain.launchers.rendezvous import Rendezvous
from hvdtrain.terminal import say, warn


@dataclass(eq=False)
class Rank:
    """One rank's process."""

    name: str
    host: str  # as the user listed it
    slot: int
    has_state: bool
    hostname: str | None = None  # known once the rank has connected
    is_ready: bool = False  # it waits for a place in the next group
    is_evicted: bool = False  # its host is about to be taken away
    is_unwanted: bool = False  # its host is no longer listed
    has_crashed: bool = False


class Group:
    def __init__(
        self, founders: list[Rank], least: int | None, hub: Hub, rendezvous: Rendezvous, kill: Callable[[Rank], None]
    ) -> None:
        """With `least` None, the job ends with a save when it loses any rank."""
        self.members = list(founders)
        self.joiners: list[Rank] = []
        self.most_ranks = 0  # 0 until the ranks can regroup
        self.is_stopping = False
        self.exit_code: int | None = None
        self.verdict: Verdict | None = None  # why the job has failed
        self._least = least or len(founders)
        self._is_elastic = least is not None
        self._hub = hub
        self._rendezvous = rendezvous
        self._kill = kill
        self._patience = Patience()
        self._brief: dict[str, Any] = {}
        self._step = 0
        self._is_forming = False
        self._losses: list[Verdict] = []
        self.dismissed: set[Rank] = set()
        self._is_last = False
        self._watch()

    @property
    def silence_timeout(self) -> float:
        return SILENCE_SECONDS if self._is_elastic and self.most_ranks else self._patience.silence_timeout

    def hear(self, rank: Rank, message: dict[str, Any] | None) -> None:
        if self.exit_code is not None:
            return
        if rank not in (*self.members, *self.joiners):
            self._hub.drop(rank.name)
        elif message is None:
            self.lose(rank)
        elif "beat" in message:
            self._hub.send(rank.name, echo=message["sent"])
            self._step = max(self._step, message["step"])
            if rank in self._watched:
                self._monitor.hear(self._watched.index(rank), Beat(*message["beat"]), time.monotonic())
        elif "hello" in message:
            self._greet(rank, message["hello"], Patience(**message["patience"]))
        elif "brief" in message:
            self._brief = message["brief"]
            self.most_ranks = message["most_ranks"]
            self._watch()
        elif "ready" in message:
            rank.is_ready = True
            rank.has_state = message["has_state"]
            if rank in self.members:
                self._begin_forming(is_broken=False)
        elif "caught_up" in message:
            rank.has_state = True
        elif "leaving" in message:
            rank.is_evicted = True
        elif "left" in message:
            self._remove(rank)
            say(f"A rank on {rank.hostname} has left the job.")
        elif "failure" in message:
            rank.has_crashed = True
            self.lose(rank, Verdict(**message["failure"]), message["is_fatal"])
        elif "finished" in message and rank is self._watched[0]:
            self._finish(message["finished"])

    def lose(self, rank: Rank, verdict: Verdict | None = None, is_fatal: bool = False) -> None:
        if rank in self.joiners:
            self._remove(rank)
            if verdict:
                warn(f"a rank on {rank.host} could not join: {verdict.message}")
        elif rank in self.members and self.exit_code is None:
            verdict = verdict or disappearance(self._watched.index(rank), self._hostnames())
            if is_fatal or not self.most_ranks or len(self.members) == 1:
                self._fail(verdict)
                return
            self._remove(rank)
            self._losses.append(verdict)
            self._begin_forming(is_broken=True)
            if len(self.members) >= self._least:
                say(f"{verdict.traceback}hvdtrain: warning: {verdict.message}")

    def advance(self) -> None:
        """Looks for silent and hung ranks, and forms the next group when it is due."""
        if self.exit_code is None and (verdict := self._monitor.check(time.monotonic())):
            is_fatal = len(verdict.ranks) == len(self.members)
            for rank in [self._watched[number] for number in verdict.ranks]:
                self.lose(rank, verdict, is_fatal)
        if self.exit_code is not None:
            return
        for rank in [it for it in self.joiners if it.is_evicted or it.is_unwanted]:
            self._remove(rank)
        if any(it.is_evicted and it not in self._leavers() for it in self.members):
            self.is_stopping = True
        if not self._is_forming and (self._leavers() or self._newcomers()):
            self._begin_forming(is_broken=False)
        if self._is_forming and all(rank.is_ready for rank in self.members):
            self._form()

    def _greet(self, rank: Rank, hostname: str, patience: Patience) -> None:
        rank.hostname = hostname
        if rank in self.joiners:
            self._hub.send(rank.name, brief=self._brief, step=self._step)
        elif patience != self._patience:
            self._patience = patience
            self._watch()
        self._monitor.hosts = self._hostnames()

    def _leavers(self) -> list[Rank]:
        """Returns the ranks that are to leave, if the job can go on without them."""
        staying = [it for it in self.members if not (it.is_evicted or it.is_unwanted)]
        can_go_on = self.most_ranks and len(staying) >= self._least and any(it.has_state for it in staying)
        return [it for it in self.members if it not in staying] if can_go_on and not self.is_stopping else []

    def _newcomers(self) -> list[Rank]:
        """Returns the joiners that are ready. A host's ranks join together, since each change pauses the job."""
        unready = {it.host for it in self.joiners if not it.is_ready}
        ready = [it for it in self.joiners if it.host not in unready]
        return [] if self.is_stopping or self._is_last else ready[: max(0, self.most_ranks - len(self.members))]

    def _begin_forming(self, is_broken: bool) -> None:
        if is_broken:
            self._rendezvous.close()
        if is_broken or not self._is_forming:
            for rank in self.members:
                self._hub.send(rank.name, regroup=True, is_broken=is_broken)
        self._is_forming = True

    def _form(self) -> None:
        if not any(rank.has_state for rank in self.members):
            self._fail(self._losses[-1])
            return
        # A leaving rank first finishes its writes.
        for rank in {*self._leavers()} - self.dismissed:
            self.dismissed.add(rank)
            self._hub.send(rank.name, dismissed=True)
        if self.dismissed:
            return
        newcomers = self._newcomers()
        self.joiners = [it for it in self.joiners if it not in newcomers]
        # The order is otherwise kept, so rank 0 stays rank 0 for as long as it lives.
        self.members = sorted([*self.members, *newcomers], key=lambda rank: not rank.has_state)
        self._is_last = len(self.members) < self._least and bool(self._losses)
        names = [rank.name for rank in self.members]
        losses = [verdict.message for verdict in self._losses]
        places = self._rendezvous.open([rank.host for rank in self.members])
        for rank, variables in zip(self.members, places, strict=True):
            rank.is_ready = False
            self._hub.send(rank.name, place=asdict(Place(variables, names, losses, self._is_last)))
        self._is_forming = False
        self._watch()

    def _remove(self, rank: Rank) -> None:
        (self.members if rank in self.members else self.joiners).remove(rank)
        self.dismissed.discard(rank)
        if rank in self._watched:
            self._monitor.forget(self._watched.index(rank))
        self._hub.drop(rank.name)
        self._kill(rank)

    def _watch(self) -> None:
        """Starts to monitor the present members, under their present numbers."""
        self._watched = list(self.members)
        now = time.monotonic()
        self._monitor = Monitor(self._hostnames(), replace(self._patience, silence=self.silence_timeout), now)
        for number, rank in enumerate(self.members):
            if rank.hostname:
                self._monitor.hear(number, Beat(0, 0, "starting", True), now)

    def _hostnames(self) -> list[str]:
        return [rank.hostname or rank.host for rank in self._watched]

    def _finish(self, exit_code: int) -> None:
        if self._is_last and exit_code != EXIT_DONE:
            self._fail(self._losses[-1])
            return
        self.exit_code = exit_code
        for rank in self.members:
            self._hub.send(rank.name, released=True)

    def _fail(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.exit_code = verdict.exit_code
        for rank in self.members:
            self._hub.send(rank.name, end=asdict(verdict))
