"""Runs this environment's pip. hvdtrain requires pip, so environments made by uv have it too."""

import subprocess
import sys
from collections.abc import Mapping

from hvdtrain.errors import HvdtrainError


def pip(*words: str, environment: Mapping[str, str] | None = None) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", *words]
    result = subprocess.run(command, env=environment, capture_output=True, errors="replace")
    if result.returncode:
        reason = "\n".join(result.stderr.strip().splitlines()[-15:])
        raise HvdtrainError(f"`pip {' '.join(words)}` failed:\n{reason}")
