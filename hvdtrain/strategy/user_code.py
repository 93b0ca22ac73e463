"""Loads the user's functions and classes by their names in a table, and decides which may be imported."""

import functools
import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from hvdtrain.errors import InputError

TRUSTED_CODE = "HVDTRAIN_TRUSTED_CODE"

# The fields of log records. A user's metric may not have any of these names.
RESERVED_FIELDS = frozenset(
    """kind step epoch phase seconds time number count loss total_loss top1 top5 balanced_top1 map f1 lr batch_size
    top1_low top1_high top5_low top5_high balanced_top1_low balanced_top1_high
    global_batch image_size images_per_second input_wait raw sets subset only_answer plateau""".split()  # noqa: SIM905
)

_registered: dict[str, Any] = {}  # objects that were passed from Python, by their names
_named_by_user: set[str] = set()  # the code that this program has asked to train with


def name_of(function: Any) -> str:
    """Returns the name `module:function`. If that name can be imported, the run also works from the command line."""
    if isinstance(function, functools.partial):
        return f"{name_of(function.func)}.<partial>"
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}{'' if named is function else '.<object>'}"


def short_name(name: str) -> str:
    """Returns the function's own name, without its module or what encloses it."""
    return name.partition(":")[2].removesuffix(".<partial>").removesuffix(".<object>").rpartition(".")[2]


@contextmanager
def registering(function: Any) -> Iterator[str]:
    """Yields a name under which `load` finds the object inside the block.

    All lambdas have the same name, so a second lambda gets a number. The name is forgotten after the block."""
    name = base = name_of(function)
    before = dict(_registered)
    while _registered.setdefault(name, function) is not function:
        name = f"{base}.<{len(_registered)}>" if name == base else f"{name}+"
    try:
        yield name
    finally:
        _registered.clear()
        _registered.update(before)


def load(name: str, role: str) -> Any:
    """Returns the object that `module:name` refers to. `role`, such as `loss`, is used in error messages.

    The current folder is searched last, and only if it holds the named module, because it may be a downloaded run."""
    if name in _registered:
        return _registered[name]
    module, _, attribute = name.partition(":")
    here = str(Path.cwd())
    try:
        if here not in sys.path and PathFinder.find_spec(module.partition(".")[0], [here]):
            sys.path.append(here)
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:  # importing runs the user's module, which may raise anything
        if _is_private_to_a_program(name):
            raise _private_error(name, role) from error
        raise InputError(
            f"{role} {name}: cannot be imported: {type(error).__name__}: {error}. Its module must be in the current "
            "folder or on PYTHONPATH, on every host."
        ) from error
    if not callable(found):
        raise InputError(f"{role} {name}: is a {type(found).__name__}, not a function or a class.")
    return found


@contextmanager
def blaming(role: str, name: str) -> Iterator[None]:
    """Turns any error inside the block into a message that names the user's code."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(getattr(error, "message", error)).strip().partition("\n")[0][:400].rstrip(".")
        raise InputError(f"{role} {name}: raised {type(error).__name__}: {cause}.") from error


def note_named_by_user(names: Iterable[str]) -> None:
    """Marks code as trusted, so that a program can use the run it just trained without naming the code again."""
    _named_by_user.update(names)


def is_trusted(name: str) -> bool:
    """Whether the user has named this code, in this program or in the environment."""
    trusted = {entry.strip() for entry in os.environ.get(TRUSTED_CODE, "").split(",")} - {""}
    return name in _registered or name in _named_by_user or bool(trusted & {name, name.partition(":")[0]})


def require_named_by_user(stored: str, place: object, named: str | None = None, role: str = "model") -> None:
    """Raises InputError if only a stored file names this code, because importing it would let a file execute code.

    `named` is the name that the user's own command or table gives."""
    if ":" not in stored or stored == named or is_trusted(stored):
        return
    if _is_private_to_a_program(stored):
        raise _private_error(stored, role)
    is_plain = all(part.isidentifier() for part in stored.replace(":", ".", 1).split("."))
    name = stored if is_plain else "MODULE:FUNCTION"  # the advice may be pasted into a shell
    flag = f" `eval`, `predict` and `export` also take --model {name}." if role == "model" else ""
    raise InputError(
        f"{place}: its {role} is the function {stored!r:.200}, and hvdtrain imports only code that you name. If you "
        f"trust that code, set {TRUSTED_CODE}={name}.{flag}"
    )


def _is_private_to_a_program(name: str) -> bool:
    """Returns whether the function exists only in the script or notebook that defined it, and so cannot be imported."""
    return name.startswith("__main__:") or "<" in name


def _private_error(name: str, role: str) -> InputError:
    again = "give --model module:function" if role == "model" else "name it as module:function"
    return InputError(
        f"{role} {name} is a function of the script or notebook that trained it. "
        f"From Python, pass that function as `{role}`; or put it in a module, and {again}."
    )
