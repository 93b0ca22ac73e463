"""What the coordinator of `hvdtrain launch` tells a rank about its place in the job, and the times that both keep."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

SEAT = "HVDTRAIN_SEAT"
LOOPBACK = "127.0.0.1"
BEAT_SECONDS = 0.5
SILENCE_SECONDS = 10  # after this long without a beat, a job with --min_np goes on without the rank
LEASE_SECONDS = 8  # a rank may write for this long after a beat that was answered. It must be the shorter of the two
ORPHAN_SECONDS = 120  # after this long without an answer, a rank exits


@dataclass(frozen=True)
class Seat:
    """One process's identity, which lasts as long as the process."""

    address: str  # the coordinator's
    port: int
    token: str
    name: str  # the job's name, a hyphen and a serial number
    slot: int  # selects the GPU
    slots: int
    joins: int  # for a rank that joins a running job, the expected number of ranks, and otherwise 0
    may_leave: bool  # whether TERM means that only this rank leaves
    launch_seconds: float  # how long the launcher took to get to this process

    def seconds_since_launch(self) -> float:
        return self.launch_seconds + max(0, time.time() - psutil.Process().create_time())


@dataclass(frozen=True)
class Place:
    """A rank's place in one group of ranks."""

    variables: dict[str, str]  # Horovod's
    names: list[str]  # of all the ranks in order
    losses: list[str]  # why each rank was lost, since the launcher started the job
    is_last: bool  # too few ranks are left, so they only save


def own_seat(variables: Mapping[str, str] = os.environ) -> Seat | None:
    return Seat(**json.loads(variables[SEAT])) if SEAT in variables else None


def has_departed(name: str, names: list[str]) -> bool:
    """Whether `name` is a former rank of the job whose ranks are now `names`."""
    return name not in names and any(name.partition("-")[0] == it.partition("-")[0] for it in names)
