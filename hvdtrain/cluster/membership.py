"""A rank's link to the coordinator of `hvdtrain launch`, which decides which ranks form the job.

It takes the watchdog's place. docs/architecture.md describes the messages."""

import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NoReturn

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.failures import ECHO_SECONDS, describe_failure, is_from_collective, record_and_exit
from hvdtrain.cluster.links import dial
from hvdtrain.cluster.monitor import Patience, Verdict
from hvdtrain.cluster.seats import BEAT_SECONDS, LEASE_SECONDS, ORPHAN_SECONDS, Place, Seat
from hvdtrain.errors import EXIT_FAILED, EXIT_STOPPED, HvdtrainError
from hvdtrain.signals import has_received

_POLL_SECONDS = 0.1


class Member:
    """A context manager around all of a rank's work. An error inside it ends the process."""

    def __init__(self, cluster: Cluster, seat: Seat, patience: Patience) -> None:
        self.seat = seat
        self.on_failure: Callable[[Verdict], None] = lambda verdict: None
        self.on_leaving: Callable[[], None] = lambda: None
        self.step: Callable[[], int] = lambda: 0  # tells a joining rank which phases to prepare for
        self._cluster = cluster
        self._notice = threading.Event()  # set from when the coordinator wants a new group until it has formed one
        self._is_broken = False
        self._has_asked_to_leave = False
        self._is_released = threading.Event()
        self._leased_until = -math.inf
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        if not (link := dial([seat.address], seat.port, seat.token, seat.name)):
            raise HvdtrainError(f"{cluster.host} cannot reach the launcher at {seat.address}, port {seat.port}.")
        self._link = link
        link.send(hello=cluster.host, patience=asdict(patience))
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Member":
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            if is_from_collective(error):
                time.sleep(ECHO_SECONDS)
            # Another rank would meet one of our own errors too, but may be spared a crash.
            is_fatal = isinstance(error, HvdtrainError)
            self._link.send(failure=asdict(describe_failure(error, self._cluster)), is_fatal=is_fatal)
        self._thread.join()

    @property
    def must_regroup(self) -> bool:
        return self._notice.is_set()

    def is_interrupted_by(self, error: Exception) -> bool:
        """Whether the error comes from a change of the ranks, and not from a fault of this rank."""
        return is_from_collective(error) and self._notice.wait(ECHO_SECONDS)

    def confirm(self) -> None:
        """Waits until it is certain that no other rank has taken this one's place. Call it before each write."""
        while time.monotonic() > self._leased_until:
            time.sleep(_POLL_SECONDS / 10)

    def announce(self, brief: dict[str, Any], most_ranks: int) -> None:
        """Says that the run can now outlive a rank. A joining rank will need `brief` to build its model."""
        self._link.send(brief=brief, most_ranks=most_ranks)

    def wait_for_brief(self) -> tuple[dict[str, Any], int]:
        """Returns what rank 0 has announced, and the step that the run has reached."""
        answer = self._answers.get()
        return answer["brief"], answer["step"]

    def report_caught_up(self) -> None:
        """Tells the coordinator that this rank has the run's state, so that the job can go on without the others."""
        self._link.send(caught_up=True)

    def regroup(self, has_state: bool) -> Place:
        """Leaves the old group and connects to the next. Exits if this rank has no place in it."""
        cluster = self._cluster
        cluster.mesh.disconnect()
        cluster.pulse.arrive()
        self._link.send(ready=True, has_state=has_state)
        answer = self._answers.get()
        if "released" in answer:  # rank 0 has finished meanwhile
            os._exit(EXIT_STOPPED)
        if "dismissed" in answer:
            self.on_leaving()
            self._link.send(left=True)
            os._exit(EXIT_STOPPED)
        place = Place(**answer["place"])
        cluster.move(place.variables)
        return place

    def finish(self, exit_code: int) -> bool:
        """Waits for rank 0 to finish too. Returns False if a rank is lost first, so that the end must be redone."""
        self._link.send(finished=exit_code)
        while not self._is_released.wait(_POLL_SECONDS):
            if self._is_broken and self._cluster.rank > 0:
                return False
        return True

    def _watch(self) -> None:
        next_beat = 0.0
        unanswered = 0  # beats, and not seconds, because this process may itself have been suspended
        while not self._is_released.is_set():
            if (now := time.monotonic()) >= next_beat:
                next_beat = now + BEAT_SECONDS
                unanswered += 1
                self._link.send(beat=self._cluster.pulse.beat(), sent=now, step=self.step())
            if unanswered * BEAT_SECONDS > ORPHAN_SECONDS:
                _vanish()
            for message in self._link.poll(_POLL_SECONDS):
                unanswered = 0
                self._receive(message)
            if self._is_broken:
                self._cluster.mesh.sever()
            if self.seat.may_leave and not self._has_asked_to_leave and has_received(signal.SIGTERM):
                self._has_asked_to_leave = True
                self._link.send(leaving=True)

    def _receive(self, message: dict[str, Any] | None) -> None:
        if message is None:
            _vanish()
        elif "echo" in message:
            # Counted from when the beat was sent, because the echo may have waited while this rank was frozen.
            self._leased_until = max(self._leased_until, message["echo"] + LEASE_SECONDS)
        elif "regroup" in message:
            self._is_broken |= message["is_broken"]
            self._notice.set()
        elif "end" in message:
            self._leased_until = math.inf
            record_and_exit(self.on_failure, Verdict(**message["end"]))
        elif "released" in message:
            self._leased_until = math.inf
            self._is_released.set()
            self._answers.put(message)
        else:
            if "place" in message:
                self._is_broken = False
                self._notice.clear()
            self._answers.put(message)


def _vanish() -> NoReturn:
    """Exits without writing anything, because the job may have gone on without this rank."""
    os._exit(EXIT_FAILED)
