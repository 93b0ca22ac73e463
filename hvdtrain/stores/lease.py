"""A lease that prevents two jobs from using the same folder in an object store.

The lease is an object that its holder rewrites every few seconds with conditional writes.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.atomic import write_atomically
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.stores.client import Changed, Refused, seconds_in
from hvdtrain.stores.path import StorePath
from hvdtrain.terminal import say

LEASE = ".hvdtrain.lease"
HOLDER_ID = ".hvdtrain-seat"
FORMAT_VERSION = 1
_RENEWALS_A_TERM = 10
# GCS allows one write per second to an object.
_SHORTEST_RENEWAL_SECONDS = 1.0
_LONGEST_RENEWAL_SECONDS = 3.0
_RENEWALS_WATCHED = 3

Terms = dict[str, Any]


def read_lease(folder: StorePath) -> Terms | None:
    try:
        terms = json.loads((folder / LEASE).read_bytes())
        is_newer = terms["format"] > FORMAT_VERSION
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / LEASE}: is damaged. If no job is running there, delete it.") from error
    if is_newer:
        raise InputError(f"{folder / LEASE} is in format {terms['format']}, which needs a newer hvdtrain.")
    return terms


def seconds_left(terms: Terms | None) -> float:
    """Returns the seconds until the lease expires, assuming that this host's clock agrees with the holder's."""
    if terms is None or terms["released"]:
        return 0
    return min(max(terms["time"] + terms["seconds"] - time.time(), 0), terms["seconds"])


class Lease:
    def __init__(
        self,
        folder: StorePath,
        locked: Path,
        note: Callable[[], Any] = lambda: None,
        token: str | None = None,
        has_departed: Callable[[str], bool] = lambda token: False,
    ) -> None:
        """Acquires the lease. Waits for a dead job's lease to expire, and raises an error if a live job holds it.

        `locked` is a local folder whose lock the caller holds, which proves that any job that used that folder before
        is dead. Each renewal stores the result of `note()` in the lease. A holder whose token `has_departed` is known
        to write no more, and is not waited for.
        """
        if not (locked / HOLDER_ID).exists():
            write_atomically(locked / HOLDER_ID, secrets.token_hex(8))
        seat = (locked / HOLDER_ID).read_text()
        self._folder = folder
        self._object = folder / LEASE
        self._note = note
        self._seconds = seconds_in("HVDTRAIN_LEASE_SECONDS", 30)
        self._holder = {
            "token": token or secrets.token_hex(8),
            "seat": seat,
            "host": socket.gethostname(),
            "pid": os.getpid(),
        }
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._renewed = 0.0
        self._loss: str | None = None
        self._version_id: str | None = None  # the version ID of this job's last write
        self._deletes_old_versions = True

        version, earlier = self._read()
        unreleased = earlier if earlier and not earlier["released"] else {}
        self.is_inherited = all(unreleased.get(name) == self._holder[name] for name in ("seat", "host"))
        self.earlier_note = unreleased.get("note")
        if unreleased and not (self.is_inherited or has_departed(unreleased["token"])):
            version = self._wait_out(version, unreleased)
        if not self._write(version):
            raise self._taken()
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()

    def raise_if_lost(self) -> None:
        if self._loss:
            raise HvdtrainError(f"{self._folder} {self._loss}, so this job stops and writes nothing more there.")

    def is_fresh(self) -> bool:
        """Returns whether the store has accepted a renewal within the last half of the lease's duration."""
        return time.monotonic() - self._renewed <= self._seconds / 2

    def confirm(self) -> None:
        """Raises an error unless this job still holds the lease.

        Call this before each change to the folder, because another job may have taken the lease while the store was
        unreachable or this process was frozen.
        """
        if not self.is_fresh():
            self._renew()
        self.raise_if_lost()

    def release(self) -> None:
        self._renew(releasing=True)

    def abandon(self) -> None:
        """Stops renewing the lease and lets it expire, unless it has already been released."""
        self._loss = self._loss or "has been given up"

    def _wait_out(self, version: str | None, terms: Terms) -> str | None:
        """Waits for another job's lease to expire, and returns the version to overwrite. Raises if it is renewed.

        Even a lease that looks expired is watched for a while, because the clocks may differ or the store may have had
        an outage.
        """
        renewal = _renewal_seconds(terms["seconds"])
        wait = max(seconds_left(terms), _RENEWALS_WATCHED * renewal)
        say(f"{self._folder} was last held by a job on {terms['host']}. Waiting up to {wait:.0f} s for its lease.")
        deadline = time.monotonic() + wait
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, renewal / 2))
            latest, terms_now = self._read()
            if terms_now is None or terms_now["released"]:
                return latest
            if latest != version:
                raise self._taken()
        return version

    def _keep_renewing(self) -> None:
        while not (self._loss or self._released.wait(_renewal_seconds(self._seconds))):
            with suppress(HvdtrainError):  # `confirm` will get the same error and report it
                self._renew()

    def _renew(self, releasing: bool = False) -> None:
        """Renews or releases the lease. It reads first, because a write can succeed although its response is lost."""
        with self._renewing:
            if self._loss or self._released.is_set():
                return
            version, terms = self._read()
            if releasing:
                self._released.set()
            if not (self._is_own(terms) and self._write(version)):
                self._loss = "has been taken over by another job" if terms else "has been deleted or moved"
            elif releasing:
                self._loss = "has been released"

    def _read(self) -> tuple[str | None, Terms | None]:
        """Returns the lease object's version and its terms.

        The version is read first. If the lease changes between the two reads, the version is stale and the next write
        fails, which is the safe outcome.
        """
        entry = self._object.entry()
        return (entry.version, read_lease(self._folder)) if entry else (None, None)

    def _write(self, version: str | None) -> bool:
        """Writes the lease if it still has `version`. Returns False if the lease is another job's or is gone.

        The lease counts as renewed only once the store has this write.
        """
        started = time.monotonic()
        terms = {"format": FORMAT_VERSION, **self._holder, "time": time.time(), "seconds": self._seconds}
        content = json.dumps(terms | {"released": self._released.is_set(), "note": self._note()}).encode()
        version_id = None
        try:
            version_id = self._object.ask(lambda client: client.replace(self._object.key, content, version))
        except (Changed, FileNotFoundError) as error:
            latest, stored = self._read()
            if latest == version and (stored is None or stored["time"] != terms["time"]):
                raise Refused(
                    f"{self._object}: the store refuses a conditional write whose condition holds. "
                    "A run folder needs a store that honours If-Match and If-None-Match."
                ) from error
            if stored is None or not self._is_own(stored):
                return False
            if stored["time"] != terms["time"]:  # an earlier write by this job has arrived late
                return self._write(latest)
        self._renewed = started
        self._delete_old_version(version_id)
        return True

    def _delete_old_version(self, new_id: str | None) -> None:
        """Deletes this job's previous version of the lease, because a versioned bucket would keep every renewal.

        Other jobs' versions are never deleted, and deleting stops if the credentials do not allow it.
        """
        old_id = self._version_id
        self._version_id = new_id
        if old_id and old_id != new_id and self._deletes_old_versions:
            try:
                self._deletes_old_versions = self._object.ask(lambda it: it.delete_old(self._object.key, old_id))
            except (Refused, FileNotFoundError):
                self._deletes_old_versions = False

    def _is_own(self, terms: Terms | None) -> bool:
        return terms is not None and terms["token"] == self._holder["token"]

    def _taken(self) -> InputError:
        terms = read_lease(self._folder)
        holder = f" (process {terms['pid']} on {terms['host']})" if terms else ""
        return InputError(f"{self._folder}: another job{holder} is running there. Stop it, or choose another folder.")


def _renewal_seconds(term: float) -> float:
    return min(max(term / _RENEWALS_A_TERM, _SHORTEST_RENEWAL_SECONDS), _LONGEST_RENEWAL_SECONDS)
