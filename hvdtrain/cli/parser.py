"""argparse with hvdtrain's manners: `_` or `-` in flags, suggestions, and one-line errors."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from hvdtrain.errors import InputError, did_you_mean

Number = TypeVar("Number", int, float)


class Parser(argparse.ArgumentParser):
    """Declare flags with underscores. What follows a lone `--` is passed on untouched."""

    def __init__(self, prog: str, description: str | None = None) -> None:
        super().__init__(
            prog=prog, description=description, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        end = words.index("--") if "--" in words else len(words)
        return self.parse_args([*map(self._known_spelling, words[:end]), *words[end:]])

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See `{self.prog} --help`.")

    def _known_spelling(self, word: str) -> str:
        if not word.startswith("--"):
            return word
        name, equals, value = word[2:].partition("=")
        flags = self._option_string_actions
        for flag in (f"--{name}", f"--{name.replace('-', '_')}", f"--{name.replace('_', '-')}"):
            if flag in flags:
                return flag + equals + value
        raise InputError(f"unknown flag --{name}.{did_you_mean(f'--{name}', flags)} See `{self.prog} --help`.")


class Switch(argparse.Action):
    """`--flag` or `--no-flag`; also `--flag true` or `--flag false`, since SageMaker gives every flag a value."""

    def __init__(self, option_strings: Sequence[str], dest: str, help: str | None = None) -> None:
        negative = "--no-" + option_strings[0][2:].replace("_", "-")
        super().__init__([*option_strings, negative], dest, nargs="?", const="true", metavar="BOOL", help=help)

    def __call__(self, parser: object, namespace: object, values: object, option_string: str | None = None) -> None:
        word = str(values).lower()
        if word not in ("true", "yes", "1", "false", "no", "0"):
            raise argparse.ArgumentError(self, f"expected true or false, got {values!r}")
        setattr(namespace, self.dest, (word in ("true", "yes", "1")) != str(option_string).startswith("--no-"))


def at_least(minimum: Number) -> Callable[[str], Number]:
    """An argparse type for finite numbers of the same type as `minimum`."""
    kind = type(minimum)

    def convert(text: str) -> Number:
        try:
            value = kind(text)
            if minimum <= value < math.inf:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {noun} of at least {minimum:g}, got {text!r}")

    return convert


def whole_numbers(text: str) -> list[int]:
    """An argparse type for a list such as `160,320`."""
    return [at_least(0)(part) for part in text.replace(",", " ").split()]
