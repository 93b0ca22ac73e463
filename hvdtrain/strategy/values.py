"""The types of a table's values, each with the spellings that people use for it."""

import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

T = TypeVar("T")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _repeated(count: int) -> Callable[[Any], Any]:
    def widen(value: Any) -> Any:
        values = value if isinstance(value, list | tuple) else [value]
        if len(values) not in (1, count):
            raise ValueError(f"should be one number or a list of {count}")
        return list(values) * (count // len(values))

    return widen


def _two(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("should be a list of two numbers, [from, to]")
    return value


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("should have the smaller number first")
    return pair


def _up_to_one(value: Any) -> Any:
    return _two(value if isinstance(value, list | tuple) else [value, 1.0])


def _height_and_width(value: Any) -> Any:
    return _repeated(2)(re.split(r"\s*[xX\u00d7]\s*", value) if isinstance(value, str) else value)


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _name(value: Any) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:g}"
    return value.strip() if isinstance(value, str) else value


def _folder(name: str) -> str:
    return re.sub(r"^\./", "", name.replace("\\", "/")).rstrip("/") or "."


Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1, lt=2**31)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
BelowOne = Annotated[Number, Field(ge=0, lt=1)]
Share = Annotated[Number, Field(gt=0, le=1)]
Side = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1, le=8192)]

Word = Annotated[T, BeforeValidator(_word)]
Name = Annotated[str, BeforeValidator(_name), Field(min_length=1)]
Folder = Annotated[str, BeforeValidator(_name), AfterValidator(_folder)]
Ramp = Annotated[tuple[T, T], BeforeValidator(_repeated(2))]
Range = Annotated[tuple[T, T], BeforeValidator(_two), AfterValidator(_ascending)]
PerChannel = Annotated[tuple[T, T, T], BeforeValidator(_repeated(3))]
AreaRange = Annotated[tuple[Share, Share], BeforeValidator(_up_to_one), AfterValidator(_ascending)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_height_and_width)]
