"""An argparse parser that accepts `_` or `-` in flags, suggests fixes for typos, and gives one-line errors."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.flags import BadValue, switch


class Parser(argparse.ArgumentParser):
    """Parses a command's flags, which should be declared with underscores. Arguments after `--` are left unchanged."""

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
    """A boolean flag, written as `--flag` or `--no-flag`.

    `--flag true` and `--flag false` also work, because SageMaker gives every flag a value.
    """

    def __init__(self, option_strings: Sequence[str], dest: str, help: str | None = None) -> None:
        negative = "--no-" + option_strings[0][2:].replace("_", "-")
        super().__init__([*option_strings, negative], dest, nargs="?", const="true", metavar="BOOL", help=help)

    def __call__(self, parser: object, namespace: object, values: object, option_string: str | None = None) -> None:
        try:
            setattr(namespace, self.dest, switch(values) != str(option_string).startswith("--no-"))
        except BadValue as error:
            raise argparse.ArgumentError(self, str(error)) from None
