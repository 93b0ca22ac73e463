"""Tells whether a job is running in a run folder.

A file lock is released when the job dies, and a heartbeat file covers the file systems on which locks are unreliable.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.file_locks import try_lock

LOCK = ".hvdtrain.lock"
HEARTBEAT = "heartbeat.json"
BEAT_SECONDS = 2
STALE_SECONDS = 30


@dataclass(frozen=True)
class Claimant:
    """Who claims a run folder. A rank of a job that outlives its ranks may take the folder from a former one."""

    token: str = field(default_factory=lambda: secrets.token_hex(8))
    has_departed: Callable[[str], bool] = lambda token: False
    confirm: Callable[[], None] = lambda: None  # returns once this rank is sure that it has not been replaced itself


class RunLock:
    """The lock that is held by the only job allowed to write to a run folder."""

    def __init__(self, folder: Path, claimant: Claimant) -> None:
        self._folder = folder
        self._confirm = claimant.confirm
        if claimant.has_departed(lock_token(folder) or ""):  # it may be frozen, with the file still locked
            (folder / HEARTBEAT).unlink(missing_ok=True)
            (folder / LOCK).unlink(missing_ok=True)
        self._file = (folder / LOCK).open("ab+", buffering=0)
        # Two tries, since `hvdtrain status` holds the lock for an instant.
        locked = try_lock(self._file)
        if locked is False:
            time.sleep(1)
            locked = try_lock(self._file)
        if locked is False or _still_beats(folder, locks_work=bool(locked)):
            self._file.close()
            beat = read_heartbeat(folder)
            holder = f" (process {beat['pid']} on {beat['host']})" if beat else ""
            raise InputError(f"{folder}: another job{holder} is running there. Stop it, or choose another --log_dir.")
        self.token = claimant.token
        try:
            self._file.truncate(0)
            self._file.write(self.token.encode())
        except OSError:
            self._file.close()
            raise
        self.seems_lost = False  # set by the heartbeat thread, so that a training step need not read the disk
        self._released = threading.Event()
        self._beating: threading.Thread | None = None

    def check(self) -> None:
        """Raises if the folder no longer belongs to this job.

        The file lock stays held when the folder is deleted or moved, so only the token in the lock file proves
        ownership.
        """
        self._confirm()
        try:
            if (self._folder / LOCK).read_bytes() == self.token.encode():
                return
            cause = "has been taken over by another job"
        except FileNotFoundError:
            cause = "has been deleted or moved"
        except OSError as error:
            cause = f"can no longer be read ({error.strerror})"
        raise HvdtrainError(f"the run folder {self._folder} {cause}, so this job stops and writes nothing more there.")

    def start_heartbeat(self, describe: Callable[[], dict[str, Any]]) -> None:
        def beat() -> None:
            while True:
                content = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time(), **describe()}
                try:
                    self.check()
                    partial = self._folder / f".{HEARTBEAT}"
                    partial.write_text(json.dumps(content))
                    partial.replace(self._folder / HEARTBEAT)
                    self.seems_lost = False
                except HvdtrainError:
                    self.seems_lost = True
                except OSError:
                    pass  # a full disk is reported by the logs and checkpoints
                if self._released.wait(BEAT_SECONDS):
                    return

        self._beating = threading.Thread(target=beat, name="heartbeat", daemon=True)
        self._beating.start()

    def release(self) -> None:
        self._released.set()
        if self._beating:
            self._beating.join()
        with suppress(OSError, HvdtrainError):
            self.check()
            (self._folder / HEARTBEAT).unlink(missing_ok=True)
        self._file.close()


def lock_token(folder: Path) -> str | None:
    """Returns the token in the lock file. Two hosts get the same token if they see the same folder."""
    try:
        return (folder / LOCK).read_text()
    except OSError:
        return None


def read_heartbeat(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / HEARTBEAT).read_text())
    except (OSError, ValueError):
        return None


def is_alive(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as file:
            was_free = try_lock(file, shared=True)
    except OSError:
        was_free = None
    return was_free is False or _recent_beat(folder, locks_work=bool(was_free)) is not None


def _recent_beat(folder: Path, locks_work: bool) -> dict[str, Any] | None:
    """Returns the heartbeat if it is recent and its job may still be alive.

    A free lock proves that a job on this host is dead. On some network file systems, it proves nothing about jobs on
    other hosts.
    """
    beat = read_heartbeat(folder)
    if beat is None or time.time() - beat["time"] > STALE_SECONDS:
        return None
    return None if locks_work and beat["host"] == socket.gethostname() else beat


def _still_beats(folder: Path, locks_work: bool) -> bool:
    if (before := _recent_beat(folder, locks_work)) is None:
        return False
    time.sleep(3 * BEAT_SECONDS)
    return read_heartbeat(folder) not in (before, None)
