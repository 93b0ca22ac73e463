"""Models that are functions of the user's: their names in a table, and which of them may be imported."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hvdtrain.errors import InputError

TRUSTED_MODELS = "HVDTRAIN_TRUSTED_MODELS"

ModelFunction = Callable[..., Any]

_lent: dict[str, ModelFunction] = {}
_trained: set[str] = set()  # the models that this program has asked to train


def name_of(function: ModelFunction) -> str:
    """`module:function`. Where that can be imported, the command line can use the run too."""
    if isinstance(function, functools.partial):
        return f"{name_of(function.func)}.<partial>"
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}{'' if named is function else '.<object>'}"


@contextmanager
def lending(function: ModelFunction) -> Iterator[str]:
    """For one call only: all lambdas share a name, and a later one must never get an earlier one's weights."""
    name, before = name_of(function), dict(_lent)
    _lent[name] = function
    try:
        yield name
    finally:
        _lent.clear()
        _lent.update(before)


def lent_function(name: str) -> ModelFunction | None:
    return _lent.get(name)


def is_private_to_a_program(name: str) -> bool:
    """Whether only the script or notebook that defined the function can have it."""
    return name.startswith("__main__:") or "<" in name


def note_named_by_user(name: str) -> None:
    """Lets a program use the run that it has just trained, without naming the function again."""
    _trained.add(name)


def require_named_by_user(stored: str, place: object, named: str | None = None) -> None:
    """Refuses a model function that only a stored file names, since importing it would let data run code.

    `named` is the model that the user's command or table gives."""
    module, colon, _ = stored.partition(":")
    trusted = {entry.strip() for entry in os.environ.get(TRUSTED_MODELS, "").split(",")} - {""}
    if not colon or stored in (named, *_lent, *_trained) or trusted & {stored, module}:
        return
    if is_private_to_a_program(stored):
        raise private_function_error(stored)
    is_plain = all(part.isidentifier() for part in stored.replace(":", ".", 1).split("."))
    name = stored if is_plain else "MODULE:FUNCTION"  # the advice may be pasted into a shell
    raise InputError(
        f"{place}: its model is the function {stored!r:.200}, and hvdtrain imports only code that you name. If you "
        f"trust that code, set {TRUSTED_MODELS}={name}. `eval`, `predict` and `export` also take --model {name}."
    )


def private_function_error(name: str) -> InputError:
    return InputError(
        f"model {name} is a function of the script or notebook that trained it. "
        "From Python, pass that function as `model`; or put it in a module, and give --model module:function."
    )
