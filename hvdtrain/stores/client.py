"""The interface that hvdtrain needs from an object store, and the logic for retrying requests."""

import math
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import BinaryIO, NamedTuple, TypeVar

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.terminal import say, warn

Result = TypeVar("Result")

# This timeout applies to connecting, and to each block that is sent or received. The libraries use their connect
# timeout for sending too.
TIMEOUT_SECONDS = 30.0
BLOCK_BYTES = 1 << 20
CONNECTIONS = 64
_FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 4.0
_SECONDS_WORTH_A_WARNING = 5
_DAMAGED_TRANSFERS_TRIED = 3


class Entry(NamedTuple):
    size: int
    version: str  # S3's ETag, or GCS's generation


class Fault(Enum):
    PASSING = auto()  # a temporary error: throttling, an outage or a broken connection
    NO_TOKEN = auto()  # credentials could not be renewed, and the library does not say whether that is temporary
    DAMAGED = auto()
    MISSING = auto()
    CHANGED = auto()
    REFUSED = auto()


class Unreachable(HvdtrainError):
    pass


class Refused(InputError):
    pass


class Damaged(HvdtrainError):
    """The bytes do not match the store's checksum."""


class Changed(HvdtrainError):
    """The object's version is not the version that the request named."""


class Client(ABC):
    """A thread-safe client for one bucket. Its methods raise the cloud library's own errors."""

    advice: str  # what to tell the user when the store refuses a request

    def __init__(self) -> None:
        self._has_warned = threading.Lock()  # held for as long as an outage lasts, so that it is reported once
        self._has_answered = False

    @abstractmethod
    def list(self, prefix: str, recursive: bool) -> dict[str, Entry | None]:
        """Returns the entries under `prefix`, by key. None marks a folder, which only non-recursive listings have."""

    @abstractmethod
    def stat(self, key: str) -> Entry: ...

    @abstractmethod
    def get(self, key: str, into: BinaryIO, start: int, version: str | None) -> None:
        """Downloads the object from byte `start` on. The libraries verify its checksum only if `start` is 0."""

    @abstractmethod
    def matches_checksum(self, key: str, content: BinaryIO) -> bool:
        """Returns whether `content` matches the store's checksum, or True if it has none for the whole object."""

    @abstractmethod
    def put(self, key: str, content: BinaryIO, size: int) -> None:
        """Uploads an object atomically, so that it appears whole or not at all."""

    @abstractmethod
    def replace(self, key: str, content: bytes, version: str | None) -> str | None:
        """Writes the object only if it has this `version` or, if `version` is None, only if it does not exist.

        Returns a version ID for `delete_old`.
        """

    @abstractmethod
    def delete_old(self, key: str, version_id: str) -> bool:
        """Deletes an overwritten version that a versioned bucket has kept. Returns False if it was not kept."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def classify_error(self, error: Exception) -> Fault | None:
        """Returns the kind of fault that an error stands for, or None if the error is not from the cloud library."""

    def with_retries(self, place: object, request: Callable[[], Result]) -> Result:
        """Retries `request` through throttling and outages, and converts the library's errors into hvdtrain's."""
        first_failure = math.inf
        pause = _FIRST_PAUSE_SECONDS
        damaged = 0
        while True:
            try:
                result = request()
            except Exception as error:
                fault = Fault.DAMAGED if isinstance(error, Damaged) else self.classify_error(error)
                if fault is None:
                    raise
                # Timed from the first failure, so that a long transfer does not count as an outage.
                first_failure = min(first_failure, time.monotonic())
                waited = time.monotonic() - first_failure
                damaged += fault is Fault.DAMAGED
                cause = str(error).rstrip(".")
                if final := self._final_error(fault, place, cause, waited, damaged):
                    raise final from error
                if waited > _SECONDS_WORTH_A_WARNING and self._has_warned.acquire(blocking=False):
                    warn(f"{place}: the store does not answer, and is being tried again: {cause}.")
                time.sleep(random.uniform(pause / 2, pause))  # jitter keeps all hosts from retrying at once
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._note_answer()
                return result

    def _final_error(self, fault: Fault, place: object, cause: str, waited: float, damaged: int) -> Exception | None:
        """Returns the error to raise, or None if the request should be retried.

        A failed renewal of credentials is retried if the credentials have worked before.
        """
        is_overdue = waited >= patience_seconds()
        if fault is Fault.MISSING:
            return FileNotFoundError(2, "No such object", str(place))
        if fault is Fault.CHANGED:
            return Changed(f"{place} has changed meanwhile. Run the same command again.")
        if fault is Fault.REFUSED or (fault is Fault.NO_TOKEN and (is_overdue or not self._has_answered)):
            return Refused(f"{place}: {cause}. {self.advice}")
        if damaged == _DAMAGED_TRANSFERS_TRIED:
            return Damaged(
                f"{place}: {damaged} transfers did not match the store's checksum. "
                "Check this host's memory, and any proxy on the way."
            )
        if is_overdue:
            return Unreachable(f"{place}: the store has not answered for {waited:.0f} s: {cause}.")
        return None

    def _note_answer(self) -> None:
        self._has_answered = True
        try:
            self._has_warned.release()
        except RuntimeError:
            return
        say("The store answers again.")


def fault_of_status(status: int) -> Fault:
    if status in (408, 429) or (status >= 500 and status != 501):
        return Fault.PASSING
    return {404: Fault.MISSING, 412: Fault.CHANGED}.get(status, Fault.REFUSED)


def patience_seconds() -> float:
    return seconds_in("HVDTRAIN_STORE_PATIENCE", 300)


def seconds_in(variable: str, default: float) -> float:
    text = os.environ.get(variable) or default
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InputError(f"{variable}={text}: expected a number of seconds, such as {default}.")
