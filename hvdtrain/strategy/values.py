"""The types of a table's values. Each type accepts the different ways in which people write such a value."""

import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

T = TypeVar("T")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _number(value: Any) -> Any:
    if isinstance(value, str) and (ratio := re.fullmatch(r"([\d.]+) */ *([\d.]+)", value)) and float(ratio[2]):
        return float(ratio[1]) / float(ratio[2])
    return _not_boolean(value)


def means_nothing(value: Any) -> bool:
    return value is None or value is False or _word(value) in ("none", "off")


def _listed(value: Any) -> list[Any]:
    """Returns the value as a list. Also splits text such as `(1, 2)`, which YAML parses as a string."""
    if isinstance(value, str) and value.startswith("(") and value.endswith(")"):
        return [part.strip() for part in value[1:-1].split(",")]
    return list(value) if isinstance(value, list | tuple) else [value]


def _repeated(count: int) -> Callable[[Any], Any]:
    def widen(value: Any) -> Any:
        if len(values := _listed(value)) not in (1, count):
            raise ValueError(f"should be one number or a list of {count}")
        return values * (count // len(values))

    return widen


def _two(value: Any) -> Any:
    if len(values := _listed(value)) != 2:
        raise ValueError("should be a list of two numbers, [from, to]")
    return values


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("should have the smaller number first")
    return pair


def _up_to_one(value: Any) -> Any:
    return _two([value, 1.0] if _listed(value) == [value] else value)


def _height_and_width(value: Any) -> Any:
    if isinstance(value, str) and len(sides := re.split(r"[xX\u00d7]", value)) > 1:
        value = [side.strip() for side in sides]
    return _repeated(2)(value)


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _name(value: Any) -> Any:
    if value is None:
        raise ValueError("should be a name. Leave the key out for its default")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value).removesuffix(".0")
    return value.strip() if isinstance(value, str) else value


def _code(name: str) -> str:
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise ValueError("should name your own code as module:name")
    return name


def _folder(name: str) -> str:
    return re.sub(r"^\./", "", name.replace("\\", "/")).rstrip("/") or "."


Number = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1, lt=2**31)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
BelowOne = Annotated[Number, Field(ge=0, lt=1)]
Share = Annotated[Number, Field(gt=0, le=1)]
Probability = Annotated[Number, Field(ge=0, le=1)]
Side = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1, le=8192)]

OrNothing = Annotated[T | None, BeforeValidator(lambda value: None if means_nothing(value) else value)]
Word = Annotated[T, BeforeValidator(_word)]
Name = Annotated[str, BeforeValidator(_name), Field(min_length=1)]
Code = Annotated[Name, AfterValidator(_code)]
Listed = Annotated[tuple[T, ...], BeforeValidator(lambda value: [] if means_nothing(value) else _listed(value))]
Folder = Annotated[str, BeforeValidator(_name), AfterValidator(_folder)]
Pair = Annotated[tuple[T, T], BeforeValidator(_listed)]
Ramp = Annotated[tuple[T, T], BeforeValidator(_repeated(2))]
Range = Annotated[tuple[T, T], BeforeValidator(_two), AfterValidator(_ascending)]
PerChannel = Annotated[tuple[T, T, T], BeforeValidator(_repeated(3))]
AreaRange = Annotated[tuple[Share, Share], BeforeValidator(_up_to_one), AfterValidator(_ascending)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_height_and_width)]
