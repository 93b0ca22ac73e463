"""Ends the job when a rank fails, dies, hangs or freezes, with one message that names that rank.

Each rank runs a thread that reports over TCP to the thread on rank 0 (the hub), so detection does not depend on the
collectives or on a shared folder. The hub monitors all ranks, and the other ranks monitor the hub.
"""

import os
import queue
import secrets
import selectors
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NoReturn

from hvdtrain.cluster.connect import Cluster, connect
from hvdtrain.cluster.links import Link, dial, listen, own_interfaces, proof, proves, routes_to
from hvdtrain.cluster.monitor import Monitor, Patience, Verdict, disappearance, name_rank, silence
from hvdtrain.cluster.pulse import Beat
from hvdtrain.errors import ERROR_PREFIX, EXIT_FAILED, HvdtrainError
from hvdtrain.runs.options import DeviceOptions
from hvdtrain.terminal import say, warn

_BEAT_SECONDS = 0.5
_ECHO_SECONDS = 5  # a failed collective usually follows from a peer's failure, which should be reported first
_LAST_WORDS_SECONDS = 30
_MAX_STRANGERS = 64
_JOIN_SECONDS = 300
_LOOPBACK = "127.0.0.1"


class Watchdog:
    """A context manager around all of a rank's work. With several ranks, an error inside it ends the process."""

    def __init__(self, cluster: Cluster, patience: Patience) -> None:
        self.on_failure: Callable[[Verdict], None] = lambda verdict: None
        self._cluster = cluster
        self._patience = patience
        self._hosts = cluster.allgather(cluster.host)
        self._own_failures: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._leaving = threading.Event()
        self._selector = selectors.DefaultSelector()
        self._peers: dict[Link, int] = {}
        self._strangers: dict[Link, None] = {}  # connections that have not authenticated yet, oldest first
        self._token = cluster.broadcast(secrets.token_hex(16))
        self._monitor = Monitor(self._hosts, patience, time.monotonic())
        self._hub: Link | None = None
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        cluster = self._cluster
        port = 0
        on_one_host = self._cluster.local_size == self._cluster.size
        if cluster.rank == 0 and cluster.size > 1:
            listener = listen(_LOOPBACK if on_one_host else "", cluster.size + _MAX_STRANGERS)
            self._selector.register(listener, selectors.EVENT_READ)
            port = listener.getsockname()[1]
        port, interfaces = cluster.broadcast((port, own_interfaces()))
        if cluster.rank > 0:
            addresses = [_LOOPBACK] if on_one_host or self._hosts[0] == cluster.host else []
            addresses += [] if on_one_host else routes_to(self._hosts[0], interfaces)
            if hub := dial(addresses, port, self._token, cluster.rank):
                self._hub = hub
                self._selector.register(hub.socket, selectors.EVENT_READ, hub)
            else:
                warn(
                    f"{name_rank(cluster.rank, self._hosts)} cannot reach the watchdog on {self._hosts[0]}, port "
                    f"{port}, so a hang may name the wrong rank. Set HVDTRAIN_WATCHDOG_PORT to a port that is open."
                )
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and self._cluster.size > 1:
            if "horovod" in str(error).lower() and not isinstance(error, HvdtrainError):
                time.sleep(_ECHO_SECONDS)
            self._own_failures.put(self._describe(error))
            self._thread.join()
            self._end(self._describe(error), speak=True)  # reached only if the watchdog thread itself has failed
        if error is None:
            self._cluster.barrier()  # no rank leaves while another may still fail
        self._leaving.set()
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            if key.data:
                key.data.send(leaving=True)
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        if error is not None:
            self.on_failure(self._describe(error))

    def _describe(self, error: BaseException) -> Verdict:
        who = name_rank(self._cluster.rank, self._hosts)
        if isinstance(error, HvdtrainError):
            return Verdict(f"{who}: {error}" if self._cluster.size > 1 else str(error), error.exit_code)
        # TensorFlow puts the cause of a graph's error on the last lines of a long message.
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        causes = [line for line in lines if "Error: " in line or "Exception: " in line]
        cause = " ".join(causes[-1:] or lines[-2:])[:1000]
        message = f"{who} failed while {self._cluster.pulse.beat().activity}: {type(error).__name__}: {cause}"
        return Verdict(message, traceback="".join(traceback.format_exception(error))[-20_000:])

    def _watch(self) -> None:
        next_beat = heard_hub = time.monotonic()
        while not self._leaving.is_set():
            asleep_since = time.monotonic()
            ready = self._selector.select(0.1)
            now = time.monotonic()
            if ready or now - asleep_since > self._patience.silence_timeout / 2:
                heard_hub = now
            for key, _ in ready:
                self._receive(key.data) if key.data else self._accept(key.fileobj)
            if not self._own_failures.empty():
                verdict = self._own_failures.get()
                if self._hub is None:
                    self._end(verdict, speak=True)
                self._hub.send(failure=asdict(verdict))
            if now >= next_beat:
                next_beat = now + _BEAT_SECONDS
                self._beat(now, now - heard_hub)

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
        for link in self._peers:
            link.send(alive=True)

    def _accept(self, listener: Any) -> None:
        with suppress(OSError):
            link = Link(listener.accept()[0])
            link.socket.settimeout(1)
            self._selector.register(link.socket, selectors.EVENT_READ, link)
            self._strangers[link] = None
        if len(self._strangers) + len(self._peers) > _MAX_STRANGERS + self._cluster.size:
            self._drop(next(iter(self._strangers)))

    def _receive(self, link: Link) -> None:
        try:
            messages = link.receive()
        except OSError:
            if link is self._hub:
                self._end_without_hub(disappearance(0, self._hosts))
            if link in self._peers:
                self._end(disappearance(self._peers[link], self._hosts), speak=True)
            return self._drop(link)
        for message in messages:
            if link is not self._hub and link not in self._peers:
                if not proves(message, self._token, message.get("rank")):
                    return self._drop(link)
                self._peers[link] = message["rank"]
                del self._strangers[link]
                link.send(proof=proof(self._token, "hub"))
            elif "beat" in message:
                self._monitor.hear(self._peers[link], Beat(*message["beat"]), time.monotonic())
            elif "failure" in message:
                self._end(Verdict(**message["failure"]), speak=link is not self._hub and "spoken" not in message)
            elif "leaving" in message:
                return self._drop(link)
        return None

    def _drop(self, link: Link) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(link.socket)
        link.socket.close()
        self._strangers.pop(link, None)
        self._monitor.forget(self._peers.pop(link, -1))

    def _end_without_hub(self, verdict: Verdict) -> NoReturn:
        assert self._hub is not None
        # Rank 0 may still read this, because mpirun resumes a frozen rank before killing it.
        self._hub.send(failure=asdict(verdict), spoken=True)
        if self._cluster.rank > 1:
            time.sleep(_ECHO_SECONDS)  # let rank 1 report the failure, if it is still alive
        self._end(verdict, speak=True)

    def _end(self, verdict: Verdict, speak: bool) -> NoReturn:
        """Reports the verdict and exits without unwinding, because the main thread may be stuck in a collective."""
        for link in self._peers:
            link.send(failure=asdict(verdict))
        with suppress(OSError):
            if speak:
                sys.stdout.flush()
                say(f"{verdict.traceback}{ERROR_PREFIX}{verdict.message}")
            elif self._hub is not None:  # the launcher kills all ranks when one exits, so let rank 0 finish first
                self._hub.socket.settimeout(_LAST_WORDS_SECONDS + 5)
                while True:
                    self._hub.receive()
        # In a thread, because the disk may be the cause of the hang.
        recorder = threading.Thread(target=self.on_failure, args=[verdict], daemon=True)
        recorder.start()
        recorder.join(_LAST_WORDS_SECONDS)
        os._exit(verdict.exit_code)


def join_job(options: DeviceOptions, patience: Patience | None = None) -> tuple[Cluster, Watchdog]:
    """Connects to the job, and returns its cluster and watchdog. Exits if the other ranks do not join in time.

    The watchdog cannot run until all ranks have joined, and MPI would wait for a missing rank for ever.
    """
    patience = patience or Patience()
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
        cluster = connect(options)
        return cluster, Watchdog(cluster, patience)
    finally:
        timer.cancel()
