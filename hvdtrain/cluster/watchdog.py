"""Ends the job when a rank fails, dies, hangs or freezes, with one message that names that rank.

Each rank runs a thread that reports over TCP to the thread on rank 0 (the hub), so detection does not depend on the
collectives or on a shared folder. The hub monitors all ranks, and the other ranks monitor the hub.
"""

import os
import queue
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, NoReturn

from hvdtrain.cluster.connect import Cluster, connect
from hvdtrain.cluster.failures import ECHO_SECONDS, describe_failure, is_from_collective, record_and_exit
from hvdtrain.cluster.hub import Hub
from hvdtrain.cluster.links import Link, dial, own_interfaces, routes_to
from hvdtrain.cluster.monitor import LAST_WORDS_SECONDS, Monitor, Patience, Verdict, disappearance, name_rank, silence
from hvdtrain.cluster.pulse import Beat
from hvdtrain.cluster.seats import BEAT_SECONDS, LOOPBACK
from hvdtrain.errors import ERROR_PREFIX, EXIT_FAILED
from hvdtrain.runs.options import DeviceOptions
from hvdtrain.terminal import say, warn

_POLL_SECONDS = 0.1
_JOIN_SECONDS = 300


class Watchdog:
    """A context manager around all of a rank's work. With several ranks, an error inside it ends the process."""

    def __init__(self, cluster: Cluster, patience: Patience) -> None:
        self.on_failure: Callable[[Verdict], None] = lambda verdict: None
        self._cluster = cluster
        self._patience = patience
        self._hosts = cluster.allgather(cluster.host)
        self._own_failures: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._leaving = threading.Event()
        self._peers: Hub | None = None  # on rank 0
        self._token = cluster.broadcast(secrets.token_hex(16))
        self._monitor = Monitor(self._hosts, patience, time.monotonic())
        self._hub: Link | None = None
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        cluster = self._cluster
        port = 0
        on_one_host = self._cluster.local_size == self._cluster.size
        if cluster.rank == 0 and cluster.size > 1:
            self._peers = Hub(LOOPBACK if on_one_host else "", self._token, cluster.size)
            port = self._peers.port
        port, interfaces = cluster.broadcast((port, own_interfaces()))
        if cluster.rank > 0:
            addresses = [LOOPBACK] if on_one_host or self._hosts[0] == cluster.host else []
            addresses += [] if on_one_host else routes_to(self._hosts[0], interfaces)
            self._hub = dial(addresses, port, self._token, cluster.rank)
            if self._hub is None:
                warn(
                    f"{name_rank(cluster.rank, self._hosts)} cannot reach the watchdog on {self._hosts[0]}, port "
                    f"{port}, so a hang may name the wrong rank. Set HVDTRAIN_WATCHDOG_PORT to a port that is open."
                )
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and self._cluster.size > 1:
            if is_from_collective(error):
                time.sleep(ECHO_SECONDS)
            verdict = describe_failure(error, self._cluster)
            self._own_failures.put(verdict)
            self._thread.join()
            self._end(verdict, speak=True)  # reached only if the watchdog thread itself has failed
        if error is None:
            self._cluster.barrier()  # no rank leaves while another may still fail
        self._leaving.set()
        self._thread.join()
        if self._peers:
            self._peers.send_to_all(leaving=True)
            self._peers.close()
        if self._hub:
            self._hub.send(leaving=True)
            self._hub.socket.close()
        if error is not None:
            self.on_failure(describe_failure(error, self._cluster))

    def _watch(self) -> None:
        next_beat = heard_hub = time.monotonic()
        while not self._leaving.is_set():
            asleep_since = time.monotonic()
            for rank, message in self._listen():
                heard_hub = time.monotonic()
                self._receive(rank, message)
            now = time.monotonic()
            if now - asleep_since > self._patience.silence_timeout / 2:
                heard_hub = now
            if not self._own_failures.empty():
                verdict = self._own_failures.get()
                if self._hub is None:
                    self._end(verdict, speak=True)
                self._hub.send(failure=asdict(verdict))
            if now >= next_beat:
                next_beat = now + BEAT_SECONDS
                self._beat(now, now - heard_hub)

    def _listen(self) -> Iterator[tuple[int, dict[str, Any] | None]]:
        if self._peers:
            yield from self._peers.poll(_POLL_SECONDS)
        elif self._hub is None:
            time.sleep(_POLL_SECONDS)
        else:
            for message in self._hub.poll(_POLL_SECONDS):
                yield 0, message

    def _beat(self, now: float, hub_silent_for: float) -> None:
        beat = self._cluster.pulse.beat()
        if self._hub is not None:
            self._hub.send(beat=beat)
            if hub_silent_for > self._patience.silence_timeout:
                self._end_without_hub(silence(0, self._hosts, self._patience))
            return
        self._monitor.hear(self._cluster.rank, beat, now)
        if verdict := self._monitor.check(now):
            self._end(verdict, speak=True)
        if self._peers:
            self._peers.send_to_all(alive=True)

    def _receive(self, rank: int, message: dict[str, Any] | None) -> None:
        if message is None and self._hub:
            self._end_without_hub(disappearance(rank, self._hosts))
        elif message is None:
            self._end(disappearance(rank, self._hosts), speak=True)
        elif "beat" in message:
            self._monitor.hear(rank, Beat(*message["beat"]), time.monotonic())
        elif "failure" in message:
            self._end(Verdict(**message["failure"]), speak=self._hub is None and "spoken" not in message)
        elif "leaving" in message and self._peers:
            self._peers.drop(rank)
            self._monitor.forget(rank)
        elif "leaving" in message:
            self._leaving.set()

    def _end_without_hub(self, verdict: Verdict) -> NoReturn:
        assert self._hub is not None
        # Rank 0 may still read this, because mpirun resumes a frozen rank before killing it.
        self._hub.send(failure=asdict(verdict), spoken=True)
        if self._cluster.rank > 1:
            time.sleep(ECHO_SECONDS)  # let rank 1 report the failure, if it is still alive
        self._end(verdict, speak=True)

    def _end(self, verdict: Verdict, speak: bool) -> NoReturn:
        if self._peers:
            self._peers.send_to_all(failure=asdict(verdict))
        with suppress(OSError):
            if speak:
                sys.stdout.flush()
                say(f"{verdict.traceback}{ERROR_PREFIX}{verdict.message}")
            elif self._hub is not None:  # the launcher kills all ranks when one exits, so let rank 0 finish first
                self._hub.socket.settimeout(LAST_WORDS_SECONDS + 5)
                while True:
                    self._hub.receive()
        record_and_exit(self.on_failure, verdict)


def join_job(options: DeviceOptions, patience: Patience | None = None) -> tuple[Cluster, Watchdog]:
    """Connects to the job, and returns its cluster and watchdog."""
    patience = patience or Patience()
    with joining_in_time(patience):
        cluster = connect(options)
        return cluster, Watchdog(cluster, patience)


@contextmanager
def joining_in_time(patience: Patience) -> Iterator[None]:
    """Exits if the other ranks do not join in time. Nothing watches the ranks until then, and MPI waits for ever."""
    seconds = max(patience.hang_timeout, _JOIN_SECONDS)

    def give_up() -> None:
        say(
            f"{ERROR_PREFIX}a rank on {socket.gethostname()} waited {seconds:g} s for the others to join. "
            "`hvdtrain doctor` checks the hosts and the network between them."
        )
        os._exit(EXIT_FAILED)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
