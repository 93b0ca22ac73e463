"""The error for a source that can be read in several ways. It suggests a command for each way, or "reading"."""

import shlex
from collections.abc import Iterable, Mapping, Sequence

from hvdtrain.errors import InputError

Reading = tuple[str, ...]  # the arguments that replace SOURCE on the command line
_MOST_SHOWN = 12


class Doubt(InputError):
    def __init__(self, cause: str, readings: Iterable[Reading] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.readings = list(dict.fromkeys(filter(None, readings)))

    def __str__(self) -> str:
        return self.with_commands("prepare", ["DEST"])

    def with_commands(self, command: str, other_words: Sequence[str]) -> str:
        if not self.readings:
            return self.cause
        lines = [shlex.join(["hvdtrain", command, *reading, *other_words]) for reading in self.readings[:_MOST_SHOWN]]
        return "\n  ".join([f"{self.cause} Say what you mean:", *lines])


class FlagDoubt(Doubt):
    """A Doubt whose readings are only flags. `open_source` puts them after the arguments that name the source."""


def as_word(path: object) -> str:
    """Returns the path as a command-line argument that cannot be mistaken for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def outright(place: str, paths: Mapping[str, str]) -> Reading:
    """Returns the reading that gives each split's path explicitly. `paths` are relative to `place`."""
    place = as_word(place)
    return tuple(word for split in sorted(paths) for word in (f"--{split}", f"{place}/{paths[split]}".rstrip("/")))
