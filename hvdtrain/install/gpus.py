"""Counts NVIDIA GPUs without loading CUDA."""

import os
import re
import subprocess

_LISTING_SECONDS = 30


def nvidia_gpu_count() -> int:
    """How many GPUs this process may use."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_LISTING_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return visible_gpus(listing, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible_gpus(listing: str, visible_devices: str | None) -> int:
    """Applies CUDA_VISIBLE_DEVICES to the output of `nvidia-smi -L`. As in CUDA, a bad entry ends the list."""
    installed = len(re.findall(r"^GPU \d+:", listing, re.MULTILINE))
    if visible_devices is None:
        return installed
    count = 0
    for entry in map(str.strip, visible_devices.split(",")):
        by_index = entry.isdecimal() and int(entry) < installed
        by_uuid = entry.startswith(("GPU-", "MIG-")) and f"UUID: {entry}" in listing
        if not (by_index or by_uuid):
            break
        count += 1
    return count
