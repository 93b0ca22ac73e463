"""Forwards a job's standard error, and remembers the first error that the job reported."""

import math
import os
import re
import sys
import threading
import time
from contextlib import suppress

from hvdtrain.errors import ERROR_PREFIX

# Open MPI prints these lines for every non-zero exit code, which makes a clean stop look like a crash.
_BOILERPLATE = re.compile(
    r"-{74}$|Primary job +terminated normally|a non-zero exit code\. Per user-direction|\w+: Forwarding signal"
    r"|\w+ detected that one or more processes exited|(thus causing )?the job to be terminated\. The first process"
    r"| +Process name: \[| +Exit code: +\d+$"
)
_SSH_GAVE_UP = re.compile(r"Timeout, server \S+ not responding")
_DRAIN_SECONDS = 5
_DYING_SECONDS = 15


class Relay:
    """Forwards what is written to `pipe`.

    Use `pipe` as the job's standard error, and exit the context after the job.
    """

    def __init__(self) -> None:
        self.first_error: str | None = None
        self.lines_since_error = 0
        self._failed_at = math.inf
        self._source, self.pipe = os.pipe()
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def __enter__(self) -> "Relay":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.pipe)
        self._thread.join(_DRAIN_SECONDS)

    def is_overdue(self) -> bool:
        """Returns whether the job reported a failure and should have ended by now.

        Open MPI waits for ever for a host that has stopped responding.
        """
        return time.monotonic() > self._failed_at + _DYING_SECONDS

    def _copy(self) -> None:
        in_boilerplate = False
        with os.fdopen(self._source, errors="replace") as lines:
            for line in lines:
                in_boilerplate = bool(_BOILERPLATE.match(line)) or (in_boilerplate and line.isspace())
                if in_boilerplate:
                    continue
                if self.first_error is not None:
                    self.lines_since_error += 1
                elif ERROR_PREFIX in line or _SSH_GAVE_UP.match(line):
                    self.first_error = line.split(ERROR_PREFIX, 1)[-1].strip()
                    self._failed_at = time.monotonic()
                with suppress(OSError):  # the job must be able to write and save even if the terminal is gone
                    sys.stderr.write(line)
                    sys.stderr.flush()
