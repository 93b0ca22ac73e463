"""Counts and names NVIDIA GPUs without loading CUDA."""

import os
import re
import subprocess

_LISTING_SECONDS = 30


def nvidia_gpu_count() -> int:
    """Returns how many GPUs this process may use."""
    return len(own_gpus())


def own_gpus() -> list[str]:
    return visible_gpus(_nvidia_smi("-L"), os.environ.get("CUDA_VISIBLE_DEVICES"))


def gpu_models() -> str:
    """Returns each GPU model on this host with its driver version, or "" if this process may use no GPU."""
    rows = _nvidia_smi("--query-gpu=name,driver_version", "--format=csv,noheader") if own_gpus() else ""
    return "; ".join(sorted(set(rows.splitlines())))


def visible_gpus(listing: str, visible_devices: str | None) -> list[str]:
    """Returns the UUIDs that CUDA_VISIBLE_DEVICES selects from the output of `nvidia-smi -L`.

    As in CUDA, an invalid entry ends the list.
    """
    installed = re.findall(r"^GPU \d+:.*UUID: ([^)]+)", listing, re.MULTILINE)
    if visible_devices is None:
        return installed
    found = []
    for entry in map(str.strip, visible_devices.split(",")):
        if entry.isdecimal() and int(entry) < len(installed):
            found.append(installed[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")) and (match := re.search(f"UUID: ({re.escape(entry)}[^)]*)", listing)):
            found.append(match[1])
        else:
            break
    return found


def _nvidia_smi(*flags: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *flags], capture_output=True, text=True, timeout=_LISTING_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
