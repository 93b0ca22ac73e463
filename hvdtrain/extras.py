"""Optional dependencies."""

import importlib.util

from hvdtrain.errors import InputError


def require_extra(extra: str, module: str, purpose: str, distribution: str | None = None) -> None:
    """Raises an error that names the extra to install if `module` is missing. Call it before importing `module`."""
    try:
        is_there = importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # the parent package is missing
        is_there = False
    if not is_there:
        raise InputError(
            f"{purpose} needs {module}, which hvdtrain's '{extra}' extra brings. "
            f"Run `pip install {distribution or module}`, or `pip install '.[{extra}]'` in a checkout."
        )
