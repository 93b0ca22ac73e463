"""Runs a job's ranks over Gloo: starts an agent on each host and a rank in each slot, and replaces those that end."""

import itertools
import json
import math
import secrets
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from typing import Any

from hvdtrain.cluster.hub import Hub
from hvdtrain.cluster.monitor import LAST_WORDS_SECONDS, Verdict
from hvdtrain.cluster.seats import LOOPBACK, SEAT, Seat
from hvdtrain.errors import ERROR_PREFIX, EXIT_DONE, EXIT_FAILED, EXIT_STOPPED
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.gloo_host import address_towards
from hvdtrain.launchers.group import Group, Rank
from hvdtrain.launchers.hosts import Host, all_local, describe, is_local, rank_count
from hvdtrain.launchers.processes import POLL_SECONDS, Orders, Process, end_all, exit_code_of
from hvdtrain.launchers.remote import python_module
from hvdtrain.launchers.rendezvous import Rendezvous, rank_variables
from hvdtrain.launchers.roster import HostWatch
from hvdtrain.terminal import say

_EVICTION_SECONDS = 180  # a slot stays empty this long after its rank was told to leave. AWS's notice is 2 minutes
_LONGEST_BACK_OFF_SECONDS = 600
_PARTING_SECONDS = 3  # how long the other ranks may outlive rank 0, or a rank that fails before it has connected


class _Agent(Process):
    """The process, such as ssh, through which a host's agent runs."""

    name: str
    heard: float | None = None  # None until the agent has connected

    def end(self) -> None:
        assert self.stdin
        self.stdin.close()


@dataclass
class _Slot:
    rank: Rank | None = None
    not_before: float = 0
    crashes: int = 0


class Coordinator:
    def __init__(
        self,
        hosts: Sequence[Host],
        transport: Transport,
        program: Sequence[str],
        watch: HostWatch | None = None,
        stderr: int | None = None,
        began: float | None = None,
    ) -> None:
        """With `watch`, the job follows its hosts as they come and go. Goodput is counted from `began`."""
        remote = next((host.name for host in hosts if not is_local(host.name)), None)
        self.must_move = False  # whether the job has stopped only to start again on other hosts
        self._address = address_towards(transport.ssh.real_name(remote)) if remote else LOOPBACK
        self._hosts = list(hosts)
        self._transport = transport
        self._program = program
        self._watch = watch
        self._stderr = stderr
        self._began = began or time.monotonic()
        self._token = secrets.token_hex(16)
        job = secrets.token_hex(8)
        self._names = (f"{job}-{number}" for number in itertools.count())
        self._hub = Hub(self._address, self._token, rank_count(hosts) + len(hosts))
        self._rendezvous = Rendezvous(self._address)
        self._agents: dict[str, _Agent] = {}
        self._former_agents: list[_Agent] = []
        founders = [Rank(next(self._names), host.name, slot, True) for host in hosts for slot in range(host.slots)]
        self._slots = {(rank.host, rank.slot): _Slot(rank) for rank in founders}
        self._running = {rank.name: rank for rank in founders}
        self._unstarted = dict(zip(founders, self._rendezvous.open([rank.host for rank in founders]), strict=True))
        self._group = Group(founders, transport.min_ranks, self._hub, self._rendezvous, self._kill)
        self._codes: Counter[int] = Counter()  # of the founders that ended without ever connecting
        self._deadline = math.inf

    def run(self, orders: Orders, grace: float = math.inf) -> int | None:
        """Returns the job's exit code, or None if it was killed on an abort or for outlasting `grace`."""
        group = self._group
        requests = 0
        next_request = 0.0
        with closing(self._hub), closing(self._rendezvous):
            try:
                while self._is_running() and not orders.abort and (now := time.monotonic()) < self._deadline:
                    group.is_stopping |= orders.stop or self.must_move
                    if group.is_stopping and now >= next_request:
                        # The request is repeated, because ranks that have not started yet miss it.
                        for agent in self._agents.values():
                            self._hub.send(agent.name, stop=True)
                        requests += 1
                        next_request = now + min(2**requests, 10)
                        self._end_within(grace)
                    self._turn()
            finally:
                end_all([*self._agents.values(), *self._former_agents])
        if group.verdict:
            say(f"{group.verdict.traceback}{ERROR_PREFIX}{group.verdict.message}")
        return self._exit_code(was_stopped=requests > 0)

    def _is_running(self) -> bool:
        return any(rank.name in self._running for rank in self._group.members)

    def _turn(self) -> None:
        group = self._group
        self._follow_hosts()
        asleep_since = time.monotonic()
        agents = {agent.name: agent for agent in self._agents.values()}
        for name, message in self._hub.poll(POLL_SECONDS):
            if name in agents:
                self._hear_agent(agents[name], message)
            elif name in self._running:
                group.hear(self._running[name], message)
            else:
                self._hub.drop(name)
        self._check_agents(asleep_since)
        group.advance()
        self._fill_slots()
        if group.exit_code is not None and group.members[0].name not in self._running:
            self._end_within(_PARTING_SECONDS)
        elif group.verdict:
            is_culprit = 0 in group.verdict.ranks
            self._end_within(_PARTING_SECONDS if is_culprit else LAST_WORDS_SECONDS + _PARTING_SECONDS)

    def _follow_hosts(self) -> None:
        group = self._group
        if group.is_stopping or group.exit_code is not None:
            return
        if self._watch and group.most_ranks and (chosen := self._watch.news(self._hosts)):
            if self._address == LOOPBACK and not all_local(chosen):  # it cannot be reached from another host
                say(f"The hosts have changed. Saving, to go on with {describe(chosen)}")
                self.must_move = True
                return
            self._hosts = chosen
            slots = {host.name: host.slots for host in chosen}
            for rank in self._running.values():
                rank.is_unwanted = rank.slot >= slots.get(rank.host, 0)
        for host in self._hosts:
            if host.name not in self._agents:
                self._agents[host.name] = self._start_agent(host.name)

    def _start_agent(self, host: str) -> _Agent:
        transport = self._transport
        login = transport.ssh.login(host, python_module("hvdtrain.launchers.agent"), transport.exports)
        agent = _Agent(login.command, stdin=subprocess.PIPE, stderr=self._stderr)
        agent.name = next(self._names)
        told = {"address": self._address, "port": self._hub.port, "token": self._token, "name": agent.name}
        told |= {"program": self._program, "interface": "lo" if self._address == LOOPBACK else transport.interface}
        assert agent.stdin
        with suppress(BrokenPipeError):
            agent.stdin.write(login.first_input + json.dumps(told).encode() + b"\n")
        return agent

    def _hear_agent(self, agent: _Agent, message: dict[str, Any] | None) -> None:
        agent.heard = -math.inf if message is None else time.monotonic()
        if message and "beat" in message:
            self._hub.send(agent.name, echo=True)
        elif message and message["exited"] in self._running:
            self._note_exit(self._running[message["exited"]], message["code"])

    def _check_agents(self, since: float) -> None:
        """Gives up each host whose agent has ended or fallen silent, and each one that is no longer wanted."""
        now = time.monotonic()
        limit = self._group.silence_timeout
        for host, agent in list(self._agents.items()):
            if agent.heard is not None and now - since > limit / 2:  # this process has been suspended
                agent.heard = now
            ranks = [rank for rank in self._running.values() if rank.host == host]
            is_idle = not ranks and all(it.name != host for it in self._hosts)
            code = exit_code_of(agent)
            if code is None and not is_idle and (agent.heard is None or now - agent.heard <= limit):
                continue
            for rank in ranks:
                if rank.hostname and rank in self._group.members:
                    self._group.lose(rank, Verdict(f"{host} is down, or the connection to it is lost."))
                self._note_exit(rank, code or EXIT_FAILED)
            self._hosts = [it for it in self._hosts if it.name != host]
            self._hub.drop(agent.name)
            agent.end()
            self._former_agents = [it for it in (*self._former_agents, self._agents.pop(host)) if it.poll() is None]

    def _note_exit(self, rank: Rank, code: int) -> None:
        del self._running[rank.name]
        self._unstarted.pop(rank, None)
        slot = self._slots[rank.host, rank.slot]
        slot.rank = None
        if rank.is_evicted:
            slot.not_before = time.monotonic() + _EVICTION_SECONDS
        elif rank.has_crashed or not rank.hostname:  # a bad GPU would crash each replacement too
            slot.not_before = time.monotonic() + min(2**slot.crashes, _LONGEST_BACK_OFF_SECONDS)
            slot.crashes += 1
        if rank in self._group.joiners:
            self._group.lose(rank)
        elif not rank.hostname and rank in self._group.members:  # it has printed its own error, if any
            self._codes[code] += 1
            if code not in (EXIT_DONE, EXIT_STOPPED):
                self._end_within(_PARTING_SECONDS)
        elif rank not in self._group.dismissed:  # whose last message may still be on its way
            self._group.lose(rank)

    def _fill_slots(self) -> None:
        group = self._group
        may_join = self._transport.min_ranks and group.most_ranks and not group.is_stopping and group.exit_code is None
        for host in self._hosts:
            if (agent := self._agents.get(host.name)) is None or agent.heard is None:
                continue
            for number in range(host.slots):
                slot = self._slots.setdefault((host.name, number), _Slot())
                if slot.rank in self._unstarted:
                    self._start_rank(slot.rank, host, self._unstarted.pop(slot.rank), joins=0)
                elif slot.rank is None and may_join and time.monotonic() >= slot.not_before:
                    slot.rank = rank = Rank(next(self._names), host.name, number, has_state=False)
                    self._running[rank.name] = rank
                    group.joiners.append(rank)
                    (alone,) = rank_variables([host.name])
                    self._start_rank(rank, host, alone, joins=min(rank_count(self._hosts), group.most_ranks))

    def _start_rank(self, rank: Rank, host: Host, variables: dict[str, str], joins: int) -> None:
        may_leave = self._transport.min_ranks is not None
        contact = self._address, self._hub.port, self._token
        seat = Seat(*contact, rank.name, rank.slot, host.slots, joins, may_leave, time.monotonic() - self._began)
        variables = variables | {SEAT: json.dumps(asdict(seat))}
        self._hub.send(self._agents[host.name].name, start=rank.name, variables=variables)

    def _kill(self, rank: Rank) -> None:
        if agent := self._agents.get(rank.host):
            self._hub.send(agent.name, kill=rank.name)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _exit_code(self, was_stopped: bool) -> int | None:
        if self._group.exit_code is not None:
            return self._group.exit_code
        if failures := [code for code in self._codes if code not in (EXIT_DONE, EXIT_STOPPED)]:
            # A rank that gets USR1 before it has installed its handler dies of it.
            return EXIT_STOPPED if was_stopped and failures[0] == 128 + signal.SIGUSR1 else failures[0]
        return None if self._is_running() else max(self._codes, default=EXIT_FAILED)
