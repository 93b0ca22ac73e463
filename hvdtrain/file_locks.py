"""File locks that are released when the holding process exits, for any reason."""

import fcntl
from typing import IO, Any


def try_lock(file: IO[Any], shared: bool = False) -> bool | None:
    """Tries to lock `file` without blocking, and returns whether that succeeded.

    Returns None if the file system does not support locks, which can be the case on Lustre.
    """
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True
