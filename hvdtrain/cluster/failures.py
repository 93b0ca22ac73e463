"""Describes the failure of this rank, and ends its process."""

import os
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.monitor import LAST_WORDS_SECONDS, Verdict
from hvdtrain.errors import HvdtrainError

ECHO_SECONDS = 5  # a failed collective usually follows from a peer's failure, which should be reported first


def is_from_collective(error: BaseException) -> bool:
    return not isinstance(error, HvdtrainError) and any(word in str(error).lower() for word in ("horovod", "gloo"))


def describe_failure(error: BaseException, cluster: Cluster) -> Verdict:
    who = f"rank {cluster.rank} on {cluster.host}"
    if isinstance(error, HvdtrainError):
        return Verdict(f"{who}: {error}" if cluster.size > 1 else str(error), error.exit_code)
    # TensorFlow puts the cause of a graph's error on the last lines of a long message.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if "Error: " in line or "Exception: " in line]
    cause = " ".join(causes[-1:] or lines[-2:])[:1000]
    message = f"{who} failed while {cluster.pulse.beat().activity}: {type(error).__name__}: {cause}"
    return Verdict(message, traceback="".join(traceback.format_exception(error))[-20_000:])


def record_and_exit(record: Callable[[Verdict], None], verdict: Verdict) -> NoReturn:
    """Exits without unwinding, because the main thread may be stuck in a collective."""
    # In a thread, because the disk may be the cause of the hang.
    recorder = threading.Thread(target=record, args=[verdict], daemon=True)
    recorder.start()
    recorder.join(LAST_WORDS_SECONDS)
    os._exit(verdict.exit_code)
