"""Adds the flags of an options dataclass to argparse, and builds the dataclass from the parsed arguments."""

import argparse
import dataclasses
from typing import Any, TypeVar

from hvdtrain.cli.parser import Switch
from hvdtrain.flags import OneOf, assignments, bare_switch, flag_group, flags_of, switch, texts

Options = TypeVar("Options")


@dataclasses.dataclass(frozen=True)
class JsonOption:
    json: bool = flag_group(None)(False, bare_switch, None, "print one JSON document and nothing else")


def add_flags(parser: argparse.ArgumentParser, *kinds: type) -> None:
    groups: dict[object, Any] = {None: parser}
    for name, flag in (pair for kind in kinds for pair in flags_of(kind).items()):
        if flag.group not in groups:
            groups[flag.group] = parser.add_argument_group(flag.group)
        if flag.one_of and (flag.group, flag.one_of) not in groups:
            groups[flag.group, flag.one_of] = groups[flag.group].add_mutually_exclusive_group()
        how: dict[str, Any] = {"type": flag.convert, "metavar": flag.metavar}
        if isinstance(flag.convert, OneOf):
            how["choices"] = flag.convert.choices.values()
        elif flag.convert in (assignments, texts):
            how["action"] = "extend"
        elif flag.convert in (switch, bare_switch):
            how = {"action": Switch if flag.convert is switch else "store_true"}
        group = groups[(flag.group, flag.one_of) if flag.one_of else flag.group]
        group.add_argument(f"--{name}", *flag.aliases, help=flag.help, **how)


def options_from(args: argparse.Namespace, kind: type[Options]) -> Options:
    given: dict[str, Any] = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in given.items() if value is not None})
