"""How much of the host's memory this job may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Maps a cgroup controller to its mount folder and the file that holds the limit. cgroup v2 has an empty controller
# name.
_LIMITS = {"": (".", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def usable_memory(root: Path = Path("/")) -> int:
    """Returns the available memory in bytes, capped by any cgroup limit.

    Docker, Kubernetes and Slurm set limits that /proc/meminfo does not show, and kill processes that exceed them.
    """
    return min([psutil.virtual_memory().available, *_limits(root)])


def _limits(root: Path) -> Iterator[int]:
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, group = line.split(":", 2)
        for controller in _LIMITS.keys() & controllers.split(","):
            tree, name = _LIMITS[controller]
            for level in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # no limit at this level
                    yield int((root / "sys/fs/cgroup" / tree / level / name).read_text())
