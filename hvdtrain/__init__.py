"""A Horovod launcher and trainer for large ImageNet jobs."""

import importlib
from typing import TYPE_CHECKING, Any

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.version import VERSION as __version__

if TYPE_CHECKING:
    from hvdtrain.api import audit, embed, evaluate, export, finetune, plan, predict, prepare, train, tune
    from hvdtrain.engine.task import Task

__all__ = [
    "HvdtrainError",
    "InputError",
    "Task",
    "__version__",
    "audit",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "plan",
    "predict",
    "prepare",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Imports the API on first use, so that a rank can install its signal handlers before any slow import."""
    if name in __all__:
        return getattr(importlib.import_module("hvdtrain.api"), name)
    raise AttributeError(f"module 'hvdtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
