"""Optional dependencies."""

import importlib.util

from hvdtrain.errors import InputError


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Call before importing `module`, so that its absence names the extra that brings it."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}, which hvdtrain's '{extra}' extra brings. "
            f"Run `pip install {module}`, or `pip install '.[{extra}]'` in a checkout."
        )
