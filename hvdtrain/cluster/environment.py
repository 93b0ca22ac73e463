"""Reads this process's rank and the job's size from the launcher's environment variables, without starting MPI."""

import os
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    launcher: str
    size_variable: str
    rank: int
    size: int


# The innermost launcher comes first, because mpirun inside a Slurm allocation inherits Slurm's variables.
_LAUNCHERS = [
    ("gloo", "HOROVOD_RANK", "HOROVOD_SIZE"),
    ("openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("pmi", "PMI_RANK", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("torchrun", "RANK", "WORLD_SIZE"),
]


def placement(variables: Mapping[str, str] = os.environ) -> Placement | None:
    """Returns this process's place in its job, or None if no launcher started it."""
    for launcher, rank_variable, size_variable in _LAUNCHERS:
        rank = variables.get(rank_variable, "")
        size = variables.get(size_variable, "")
        if rank.isdecimal() and size.isdecimal():
            return Placement(launcher, size_variable, int(rank), int(size))
    return None


def launched_rank() -> int:
    return place.rank if (place := placement()) else 0


def launched_size() -> int:
    return place.size if (place := placement()) else 1
