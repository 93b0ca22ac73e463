"""Decides from the ranks' heartbeats whether the job is stuck, and which rank is the cause."""

from collections.abc import Sequence
from dataclasses import dataclass

from hvdtrain.cluster.pulse import Beat
from hvdtrain.errors import EXIT_FAILED

LAST_WORDS_SECONDS = 30  # the time that a rank has to record a failure


@dataclass(frozen=True)
class Verdict:
    message: str
    exit_code: int = EXIT_FAILED
    traceback: str = ""
    ranks: Sequence[int] = ()  # those that died, froze or hung


@dataclass(frozen=True)
class Patience:
    hang_timeout: float = 300
    slow_timeout: float = 1800
    silence: float | None = None

    @property
    def silence_timeout(self) -> float:
        """The seconds without a heartbeat after which a rank counts as frozen.

        A dedicated thread sends the heartbeats, so only a frozen process or a lost host misses them for long.
        """
        return self.silence or min(max(self.hang_timeout, 10), 120)


def name_rank(rank: int, hosts: Sequence[str]) -> str:
    return f"rank {rank} on {hosts[rank]}"


def silence(rank: int, hosts: Sequence[str], patience: Patience) -> Verdict:
    return Verdict(
        f"{name_rank(rank, hosts)} has not answered for {patience.silence_timeout:g} s: "
        "it is frozen, or its host or network is down.",
        ranks=[rank],
    )


def disappearance(rank: int, hosts: Sequence[str]) -> Verdict:
    return Verdict(
        f"{name_rank(rank, hosts)} died without a message: it was killed or crashed. "
        "If nobody killed it, look for the out-of-memory killer in that host's dmesg.",
        ranks=[rank],
    )


class Monitor:
    def __init__(self, hosts: Sequence[str], patience: Patience, now: float) -> None:
        self.hosts = hosts
        self._patience = patience
        self._beats: dict[int, Beat] = {}
        self._heard: dict[int, float] = {}
        self._last_progress = self._last_check = now

    def hear(self, rank: int, beat: Beat, now: float) -> None:
        if beat != self._beats.get(rank):
            self._last_progress = now
        self._beats[rank] = beat
        self._heard[rank] = now

    def forget(self, rank: int) -> None:
        self._beats.pop(rank, None)
        self._heard.pop(rank, None)

    def check(self, now: float) -> Verdict | None:
        if now - self._last_check > self._patience.silence_timeout / 2:
            # The monitor itself has not run for a while, so the whole job must have been suspended.
            self._last_progress = now
            self._heard = dict.fromkeys(self._heard, now)
        self._last_check = now
        if not self._heard:
            return None
        silent_for = {rank: now - heard for rank, heard in self._heard.items()}
        quietest = max(silent_for, key=silent_for.__getitem__)
        if silent_for[quietest] > self._patience.silence_timeout:
            return silence(quietest, self.hosts, self._patience)
        is_slow = any(beat.is_slow for beat in self._beats.values())
        limit = max(self._patience.slow_timeout if is_slow else 0, self._patience.hang_timeout)
        # A silent rank may be causing the hang, so wait until it sends a heartbeat or counts as frozen.
        if now - self._last_progress > limit and silent_for[quietest] < self._patience.silence_timeout / 2:
            return self._hang(limit, "--slow_timeout" if is_slow else "--hang_timeout")
        return None

    def _hang(self, limit: float, flag: str) -> Verdict:
        fewest = min(beat.arrivals for beat in self._beats.values())
        behind = sorted(rank for rank, beat in self._beats.items() if beat.arrivals == fewest)
        who = " and ".join(name_rank(rank, self.hosts) for rank in behind[:4])
        if len(behind) == len(self.hosts) > 1:
            who = "every rank (suspect the network between them)"
        return Verdict(
            f"{who} hung: no progress for {limit:g} s while {self._beats[behind[0]].activity}. "
            f"If that can really take so long, raise {flag}.",
            ranks=behind,
        )
