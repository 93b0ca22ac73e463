"""XLA's settings, which it reads from environment variables such as XLA_FLAGS."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

_FUSION_AUTOTUNER = "--xla_gpu_experimental_enable_fusion_autotuner"
_AUTOTUNE_LEVEL = "--xla_gpu_autotune_level"
_WITH_AUTOTUNING = {_FUSION_AUTOTUNER: "true", _AUTOTUNE_LEVEL: "4"}  # XLA's defaults
_WITHOUT_AUTOTUNING = {_FUSION_AUTOTUNER: "false", _AUTOTUNE_LEVEL: "0"}


def set_default(flag: str, value: str, variable: str = "XLA_FLAGS") -> None:
    """Adds a flag unless the user has given it. Call it before TensorFlow is imported."""
    if flag not in (given := os.environ.get(variable, "")):
        escaped = re.sub(r'["\\]', r"\\\g<0>", value)
        os.environ[variable] = f'{given} {flag}="{escaped}"'.strip()


def value_of(flag: str) -> str | None:
    found = re.search(rf"""{flag}=(?:"(.*?)"|'(.*?)'|(\S*))""", os.environ.get("XLA_FLAGS", ""))
    return found[found.lastindex or 0] if found else None


@contextmanager
def without_autotuning() -> Iterator[None]:
    """Turns off XLA's autotuning, so that code compiled in this context is identical in every process.

    With autotuning, XLA times several kernels for each reduction and matrix product. The kernels sum in different
    orders, and timing noise decides which is chosen. TensorFlow has no per-function option for this, so the flags are
    changed for the whole process and then restored.
    """
    usual = {flag: value_of(flag) or default for flag, default in _WITH_AUTOTUNING.items()}
    _change(_WITHOUT_AUTOTUNING)
    try:
        yield
    finally:
        _change(usual)


def _change(flags: dict[str, str]) -> None:
    """Changes the given XLA flags, and keeps all others, by calling xla::ParseDebugOptionFlagsFromEnv."""
    parse = ctypes.CDLL("libtensorflow_framework.so.2")["_ZN3xla28ParseDebugOptionFlagsFromEnvEb"]
    given = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = " ".join(f"{flag}={value}" for flag, value in flags.items())
    parse(ctypes.c_bool(True))
    os.environ["XLA_FLAGS"] = given
