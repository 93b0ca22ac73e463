"""Applies `--set KEY=VALUE` to a table, with the same result as editing the table's file."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.strategy.loading import checked_table
from hvdtrain.strategy.syntax import Document, KeyPath, key_spelling, parse
from hvdtrain.strategy.table import Table
from hvdtrain.strategy.values import means_nothing


def with_assignments(table: Table, assignments: Sequence[str]) -> Table:
    """Returns the table with the assignments applied.

    Only the final result is validated, so two assignments can move the boundary between two phases."""
    source = table._document
    values = deepcopy(source.value)
    values["phases"] = [deepcopy(values.get("every_phase") or {}) | phase for phase in values["phases"]]
    document = Document(source.name, values, dict(source.lines))
    for assignment in assignments:
        origin = f"--set {assignment[:80]}"
        keys, value = _parsed(assignment, origin)
        targets = [keys]
        if keys[0] == "every_phase" and keys[1:] and isinstance(values["phases"], list):
            targets += [["phases", str(index), *keys[1:]] for index in range(len(values["phases"]))]
        elif keys == ["every_phase"]:
            raise InputError(f"{origin}: name one key at a time, as in --set every_phase.mixup=0.2.")
        for target in targets:
            document.origins[_assign(values, target, deepcopy(value), origin)] = origin
    return checked_table(document)


def assigned_values(assignments: Sequence[str]) -> dict[str, Any]:
    """Returns the assignments as a nested dict, for use when there is no table yet."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        origin = f"--set {assignment[:80]}"
        _assign(values, *_parsed(assignment, origin), origin)
    return values


def _parsed(assignment: str, origin: str) -> tuple[list[str], Any]:
    dotted, _, text = (part.strip() for part in assignment.partition("="))
    keys: list[str] = []
    for key in dotted.split("."):
        keys.append(key if _is_position(key) else key_spelling(key, tuple(keys)))
    if not (all(keys) and text):
        raise InputError(f"{origin}: expected KEY=VALUE, as in ema=0.99 or phases.0.lr=0.1. `none` turns a key off.")
    # Nest the value under its keys, so that it is parsed by the same rules as in a file.
    nested = "".join(f"{' ' * depth}{key!r}:\n" for depth, key in enumerate(keys)) + " " * len(keys) + text
    try:
        value = parse(nested, origin).value
    except InputError:
        raise InputError(f"{origin}: the value is not a number, a word, a [list] or a {{mapping}} in YAML.") from None
    for _ in keys:
        value = next(iter(value.values()))
    is_plain_text = isinstance(value, str) and not text.startswith(("'", '"'))
    return keys, text if is_plain_text else value  # plain text is kept whole, since a path may contain `#`


def _assign(holder: Any, keys: list[str], value: Any, origin: str) -> KeyPath:
    path: KeyPath = ()
    for key in keys:
        if path:
            if isinstance(holder, dict) and means_nothing(holder.get(path[-1])):
                holder[path[-1]] = {}
            holder = holder[path[-1]]
        path = (*path, _slot(holder, key, f"{origin}: {'.'.join(map(str, path))}"))
    holder[path[-1]] = value
    return path


def _slot(holder: Any, key: str, place: str) -> str | int:
    if isinstance(holder, dict):
        return key
    if not isinstance(holder, list):
        raise InputError(f"{place} is {holder!r}, which has no part {key!r}. Set it as a whole.")
    if not (_is_position(key) and -len(holder) <= int(key) < len(holder)):
        raise InputError(f"{place} is a list, so a position follows it: 0 to {len(holder) - 1}, or -1 for the last.")
    return int(key) % len(holder)


def _is_position(key: str) -> bool:
    return key.removeprefix("-").isdecimal() and len(key) < 10
