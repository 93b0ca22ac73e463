"""Memory that processes on one host share.

It has no path, so a small /dev/shm does not limit it, and it is freed when its last process exits or is killed."""

import os
import uuid
import weakref
from pathlib import Path
from typing import NamedTuple


class Invitation(NamedTuple):
    link: Path
    name: str


class SharedFile:
    """An anonymous file in memory. It pickles as its descriptor's number, for a child process that has inherited it."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create(f"hvdtrain-{uuid.uuid4().hex}") if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def __reduce__(self) -> tuple[type["SharedFile"], tuple[int]]:
        return SharedFile, (self.descriptor,)

    def invitation(self) -> Invitation:
        """Returns what another process needs to open this file with `join`. It is valid while this object lives."""
        link = Path(f"/proc/{os.getpid()}/fd/{self.descriptor}")
        return Invitation(link, str(Path(f"/proc/self/fd/{self.descriptor}").readlink()))

    @classmethod
    def join(cls, invitation: Invitation) -> "SharedFile | None":
        """Opens another process's file. Returns None if that process is not visible, as from another container."""
        try:
            if str(invitation.link.readlink()) != invitation.name:  # a different process with the same PID
                return None
            return cls(os.open(invitation.link, os.O_RDWR))
        except OSError:
            return None
