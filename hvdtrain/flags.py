"""Declares each option once, as a dataclass field that both the command line and the Python API read.

A converter is a function that takes what the user typed or passed, and returns the value or raises BadValue.
"""

import argparse
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.locations import user_path

Number = TypeVar("Number", int, float)
Options = TypeVar("Options")
Converter = Callable[[Any], Any]


class BadValue(argparse.ArgumentTypeError):
    def __init__(self, expected: str, value: object) -> None:
        super().__init__(f"expected {expected}, got {value!r}")


@dataclass(frozen=True)
class Flag:
    convert: Converter
    metavar: str | None
    help: str  # may contain {default}
    group: str | None
    aliases: tuple[str, ...] = ()  # other spellings on the command line, with their dashes
    one_of: str | None = None  # flags with the same value here are mutually exclusive


def flag_group(title: str | None) -> Callable[..., Any]:
    """Returns a function that declares a dataclass field as a flag, listed under `title` in the help."""

    def flag(default: object, convert: Converter, metavar: str | None, help: str, **more: Any) -> Any:
        declared = Flag(convert, metavar, help.replace("{default}", str(default)), title, **more)
        return dataclasses.field(default=default, metadata={"flag": declared})

    return flag


def flags_of(kind: type) -> dict[str, Flag]:
    return {field.name: field.metadata["flag"] for field in dataclasses.fields(kind) if "flag" in field.metadata}


def options_from_keywords(kind: type[Options], keywords: Mapping[str, object]) -> Options:
    """Builds the options from a Python call's keywords. A value of None selects the default."""
    flags = {name: flag.convert for name, flag in flags_of(kind).items()}
    values = {}
    for keyword, value in keywords.items():
        if value is None:
            continue
        name = keyword.replace("-", "_")
        is_negated = name not in flags and flags.get(name.removeprefix("no_")) in (switch, bare_switch)
        name = name.removeprefix("no_") if is_negated else name
        if name not in flags:
            raise InputError(f"unknown flag --{keyword}.{did_you_mean(f'--{name}', [f'--{it}' for it in flags])}")
        try:
            values[name] = not switch(value) if is_negated else flags[name](value)
        except BadValue as error:
            raise InputError(f"argument --{name}: {error}.") from None
    return kind(**values)


def path(value: object) -> Path:
    return user_path(str(value))


def checked(kind: Any, expected: str) -> Converter:
    """Returns a converter to a pydantic type, so that flags are validated the same way as tables and stored files."""
    adapter: Callable[[], TypeAdapter[Any]] = functools.cache(lambda: TypeAdapter(kind))

    def convert(value: object) -> Any:
        try:
            return adapter().validate_python(str(value))
        except ValidationError:
            raise BadValue(expected, value) from None

    return convert


def at_least(minimum: Number) -> Callable[[object], Number]:
    """Returns a converter to finite numbers of the same type as `minimum`."""
    if isinstance(minimum, int):
        return checked(Annotated[int, Field(ge=minimum)], f"a whole number of at least {minimum}")
    return checked(Annotated[float, Field(ge=minimum, allow_inf_nan=False)], f"a number of at least {minimum:g}")


number = checked(float, "a number")
share = checked(Annotated[float, Field(ge=0, le=1)], "a share from 0 to 1, such as 0.05")
port = checked(Annotated[int, Field(ge=1, lt=2**16)], "a port from 1 to 65535")
switch = checked(bool, "true or false")
bare_switch = checked(bool, "true or false")  # takes no value on the command line, so that a path may follow it


class OneOf:
    def __init__(self, *choices: str | int) -> None:
        self.choices = {str(choice): choice for choice in choices}

    def __call__(self, value: object) -> str | int:
        if (word := str(value).strip().lower()) not in self.choices:
            raise BadValue(f"one of {', '.join(self.choices)}", value)
        return self.choices[word]


def whole_numbers(value: object) -> list[int]:
    """Converts a list, or text such as `160,320`, to a list of whole numbers."""
    parts = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    return [at_least(0)(part) for part in parts]


def texts(value: object) -> list[str]:
    """Converts one string or a list of strings to a list. On the command line, the flag may be repeated."""
    return [str(it) for it in value] if isinstance(value, list | tuple) else [str(value)]


def assignments(value: object) -> list[str]:
    """Converts `KEY=VALUE`, a list of such strings, or a dict to a list of `KEY=VALUE` strings.

    On the command line, the flag may be repeated.
    """
    if isinstance(value, Mapping):
        return [f"{key}={json.dumps(it, ensure_ascii=False, default=str)}" for key, it in value.items()]
    return texts(value)


def seconds(value: object) -> float:
    text = str(value).strip().lower()
    total = 0.0
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(s|m|min|h|d|)", text):
        total = float(match[1]) * {"m": 60, "h": 3600, "d": 86400}.get(match[2][:1], 1)
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        total = sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    if total <= 0:
        raise BadValue("a time such as 600, 90m, 2h or 1:30:00", value)
    return total


def accuracy(value: object) -> float:
    given = at_least(0.0)(str(value).removesuffix("%"))
    if given > 100:
        raise BadValue("a fraction or a percentage", value)
    return given / 100 if given > 1 or str(value).endswith("%") else given


def count_or_all(value: object) -> int:
    return 0 if str(value).lower() == "all" else at_least(0)(value)


def step_span(value: object) -> tuple[int, int]:
    steps = whole_numbers(value)
    if len(steps) not in (1, 2) or steps[0] > steps[-1]:
        raise BadValue("a first and a last step, as in 2,5", value)
    return steps[0], steps[-1]
