"""Works out from the run folder alone whether a run is running, stalled, stopped, failed or done."""

import time
from pathlib import Path
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.liveness import BEAT_SECONDS, is_alive, read_heartbeat
from hvdtrain.stores.lease import read_lease, seconds_left
from hvdtrain.stores.path import StorePath

_SILENT_SECONDS = 5 * BEAT_SECONDS


def run_status(path: Path) -> dict[str, Any]:
    """Returns the run's summary, with an up-to-date status and step, and a human-readable `detail`."""
    alive, beat = _signs_of_life(path)
    summary = RunFolder(path).read_summary()  # read last, so that a job that has just finished does not look killed
    if not summary and not alive:
        raise InputError(f"{path}: is not a run folder: it has no summary.json. Give a run's --log_dir.")
    if not alive:
        if summary["status"] != "running":
            return summary | {"detail": summary.get("error") or summary.get("reason") or ""}
        step = beat["step"] if beat else summary["step"]
        return summary | {"status": "failed", "step": step, "detail": "the job was killed, or its host was lost"}
    if beat is None:
        return summary | {"status": "running", "step": summary.get("step", 0), "detail": "starting"}
    status = "running"
    detail = f"{beat['activity']} on {beat['host']}"
    if (silent := time.time() - beat["time"]) > _SILENT_SECONDS:
        status = "stalled"
        detail = f"rank 0 on {beat['host']} has been silent for {silent:.0f} s"
    elif beat["idle_seconds"] > beat["stalled_after"]:
        status = "stalled"
        detail = f"no progress for {beat['idle_seconds']:.0f} s while {beat['activity']}"
    live = {key: beat[key] for key in ("goodput", "slow_rank") if key in beat}
    return summary | live | {"status": status, "step": beat["step"], "detail": detail}


def _signs_of_life(path: Path) -> tuple[bool, dict[str, Any] | None]:
    """Returns whether the job is alive, and its heartbeat. In an object store, the lease holds the heartbeat."""
    if not isinstance(path, StorePath):
        return is_alive(path), read_heartbeat(path)
    terms = read_lease(path)
    return seconds_left(terms) > 0, terms["note"] if terms else None
