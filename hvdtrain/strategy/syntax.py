"""Parses YAML, JSON or a Python literal into plain values, and remembers the line of each."""

import ast
import json
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from hvdtrain.errors import InputError

KeyPath = tuple[str | int, ...]

_MAX_VALUES = 100_000  # YAML aliases can make a small file expand without end
_MAX_DEPTH = 20
_ASSIGNMENT = re.compile(r"(?:\s*#.*\n)*\s*[\w.]+\s*(?::[^=\n]+)?=\s*(?:[\[{(]|dict\()")
_BRACKET = re.compile(r"(?:\s*#.*\n)*\s*[\[{(]")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_WORD_PROCESSOR = str.maketrans("\u00a0\u2018\u2019\u201c\u201d\u2212", " ''\"\"-", "\u200b\ufeff")


@dataclass
class Document:
    name: str
    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def place(self, *path: str | int) -> str:
        """`FILE:LINE` of the value at `path`, or of the nearest thing that holds it."""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}:{self.lines[path]}" if path in self.lines else self.name

    def note(self, path: KeyPath, line: int) -> None:
        self.lines.setdefault(path, line)
        if len(self.lines) > _MAX_VALUES or len(path) > _MAX_DEPTH:
            raise InputError(f"{self.name}:{line}: the table is nested too deeply or has over {_MAX_VALUES:,} values.")


def parse(text: str, name: str) -> Document:
    text = re.sub(r"(?m)^```\w*$", "", text.translate(_WORD_PROCESSOR))  # pasted from Markdown
    text = re.sub(r"(?m)^[ \t]+|[ \t]+$", lambda blank: blank[0].expandtabs(4), text)
    text = textwrap.dedent(re.sub(r"(?m)^(\s*)//", r"\1#", text))
    try:
        if _ASSIGNMENT.match(text):
            return _parse_python(text, name)
        if _BRACKET.match(text):
            try:
                return _parse_python(text, name)
            except _NotALiteral:
                pass  # YAML's flow style looks alike, but leaves words unquoted
        return _parse_yaml(text, name)
    except (RecursionError, MemoryError):
        raise InputError(f"{name}: the table is nested too deeply.") from None


class _NotALiteral(InputError):
    pass


def _mapping(
    document: Document, path: KeyPath, pairs: Iterable[tuple[Any, int, Any]], convert: Callable[[Any, KeyPath], Any]
) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for written, line, node in pairs:
        is_ours = path[:1] != ("model_options",)
        key = re.sub(r"[-\s]+", "_", str(written).strip().lower()) if is_ours else str(written)
        if key in result:
            first = document.lines[(*path, key)]
            raise InputError(f"{document.name}:{line}: {key} is given twice (first on line {first}). Remove one.")
        document.note((*path, key), line)
        result[key] = convert(node, (*path, key))
    return result


def _parse_python(text: str, name: str) -> Document:
    document = Document(name)

    def convert(node: ast.expr, path: KeyPath) -> Any:
        document.note(path, node.lineno)
        match node:
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [convert(item, (*path, index)) for index, item in enumerate(items)]
            case ast.Dict(keys=keys, values=values):
                pairs = ((scalar(key or item), item.lineno, item) for key, item in zip(keys, values, strict=True))
                return _mapping(document, path, pairs, convert)
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                return _mapping(document, path, ((word.arg, word.lineno, word.value) for word in keywords), convert)
        return scalar(node)

    def scalar(node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and node.id in _JSON_WORDS:
            return _JSON_WORDS[node.id]
        try:
            value = ast.literal_eval(node)
            json.dumps(value)  # bytes, sets and complex numbers cannot be stored
        except (ValueError, TypeError):
            cause = f"`{ast.unparse(node)[:60]}` is not a plain value. A table is never executed: write the result."
            raise _NotALiteral(f"{name}:{node.lineno}: {cause}") from None
        return value.replace("\\/", "/") if isinstance(value, str) else value  # JSON may escape a slash

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(text).body
    except (SyntaxError, ValueError) as error:
        raise _NotALiteral(f"{name}:{getattr(error, 'lineno', None) or 1}: {error.args[0]}.") from None
    match statements:
        case [ast.Expr(value=root) | ast.Assign(value=root) | ast.AnnAssign(value=ast.expr() as root)]:
            document.value = convert(root, ())
            return document
    raise _NotALiteral(f"{name}:{statements[-1].lineno}: expected one table and nothing after it.")


def _parse_yaml(text: str, name: str) -> Document:
    document = Document(name)
    yaml = YAML(typ="safe", pure=True)

    def convert(node: Any, path: KeyPath) -> Any:
        document.note(path, node.start_mark.line + 1)
        if isinstance(node, SequenceNode):
            return [convert(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            own = [(key.value, key.start_mark.line + 1, item) for key, item in node.value if key.value != "<<"]
            merged = _mapping(document, path, own, convert)
            for item in (item for key, item in node.value if key.value == "<<"):
                for base in item.value if isinstance(item, SequenceNode) else [item]:
                    if not isinstance(base, MappingNode):
                        raise InputError(f"{document.place(*path)}: `<<` takes a mapping.")
                    document.note((*path, "<<", len(document.lines)), base.start_mark.line + 1)
                    merged = convert(base, path) | merged
            return merged
        # A folder called 0160 or 1.50 keeps its spelling, and dates or tags never become objects.
        is_name = path[-1:] in (("data_dir",), ("prefix",))
        if is_name or not str(node.tag).endswith((":int", ":float", ":bool", ":null")):
            return node.value
        return yaml.constructor.construct_object(node)

    try:
        roots = [root for root in yaml.compose_all(text.replace("\t", " ")) if root.value != ""]
        if len(roots) > 1:
            raise InputError(f"{name}:{roots[1].start_mark.line + 1}: a second YAML document starts here. Keep one.")
        document.value = convert(roots[0], ()) if roots else None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        within = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{name}:{mark.line + 1}: is not valid YAML: {error.problem}{within}.") from None
    except (YAMLError, ValueError) as error:
        raise InputError(f"{name}: is not a YAML, JSON or Python table: {str(error).splitlines()[0]}.") from None
    return document
