"""Parses YAML, JSON or a Python literal into plain values, and remembers the line of each."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from hvdtrain.errors import InputError
from hvdtrain.strategy.pasting import as_typed

KeyPath = tuple[str | int, ...]

_MAX_VALUES = 100_000  # YAML aliases can make a small file expand without end
_CHARACTERS_A_VALUE = 50  # longer text counts as several values towards the limit
_MAX_DEPTH = 20
_MAX_DIGITS = 400
_COMMENT = re.compile(r"(?m)^ *#.*")
_ASSIGNMENT = re.compile(r"[\w.]+\s*(?::[^=\n]+)?=\s*(?:[\[{(]|dict\()")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_NAME_KEYS = (("data_dir",), ("prefix",))  # a folder called 0160 or 1.50 keeps its spelling


@dataclass
class Document:
    name: str
    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    size: int = 0  # the number of values, counting each use of an alias
    origins: dict[KeyPath, str] = field(default_factory=dict)  # the flag that overrode each key, if any

    def place(self, *path: str | int) -> str:
        """Returns `FILE:LINE` of the value at `path`, or of its nearest parent, or the flag that overrode the value."""
        for changed, origin in reversed(self.origins.items()):
            if path[: len(changed)] == changed or (path == changed[: len(path)] and path and path not in self.lines):
                return origin
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}:{self.lines[path]}" if path in self.lines else self.name

    def note(self, path: KeyPath, line: int) -> None:
        self.lines.setdefault(path, line)
        self.grow(1, len(path), line)

    def grow(self, values: int, depth: int, line: int) -> None:
        self.size += values
        if self.size > _MAX_VALUES or depth > _MAX_DEPTH:
            self.refuse(line, f"the table is nested too deeply or has over {_MAX_VALUES:,} values.")

    def text(self, written: str, line: int) -> str:
        self.grow(len(written) // _CHARACTERS_A_VALUE, 0, line)
        try:
            # JSON escapes an emoji as a surrogate pair.
            joined = written.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            joined = None
        if joined is None or "\0" in joined:
            self.refuse(line, f"{written[:60]!a} has an escape that is not a character of text.")
        return joined

    def refuse(self, line: int, cause: str) -> NoReturn:
        raise InputError(f"{self.name}:{line}: {cause}") from None


def parse(text: str, name: str) -> Document:
    text = as_typed(text)
    start = _COMMENT.sub("", text).lstrip()
    # Check the size before parsing, because Python's parser needs a kilobyte of memory for each value.
    Document(name).grow(start.count(","), 0, 1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # warnings about Python's escapes and YAML's anchors
            if _ASSIGNMENT.match(start):
                return _parse_python(text, name)
            if start.startswith(("[", "{", "(")):
                try:
                    return _parse_python(text, name)
                except _NotALiteral:
                    pass  # it may be YAML's flow style, which looks similar but leaves words unquoted
            return _parse_yaml(text, name)
    except (RecursionError, MemoryError):
        raise InputError(f"{name}: the table is nested too deeply.") from None


class _NotALiteral(InputError):
    pass


def key_spelling(key: str, within: KeyPath) -> str:
    """Returns the standard spelling of a key, which may be typed in any case and with `-` or spaces for `_`.

    Model options and names that the user chose are returned unchanged."""
    is_ours = within[:1] not in (("model_options",), ("task_options",), ("class_weights",)) and within != (
        "eval",
        "sets",
    )
    return re.sub(r"[-\s]+", "_", key.strip().lower()) if is_ours else key


def _mapping(
    document: Document, path: KeyPath, pairs: Iterable[tuple[Any, int, Any]], convert: Callable[[Any, KeyPath], Any]
) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for written, line, node in pairs:
        key = key_spelling(document.text(str(written), line), path)
        if key in result:
            first = document.lines[(*path, key)]
            document.refuse(line, f"{key[:60]} is given twice (first on line {first}). Remove one.")
        document.lines.setdefault((*path, key), line)
        result[key] = convert(node, (*path, key))
    return result


def _parse_python(text: str, name: str) -> Document:
    document = Document(name)
    lines = text.encode().split(b"\n")  # a node's columns count bytes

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
            case ast.Constant(value=float(number)) if path[-1:] in _NAME_KEYS and not number.is_integer():
                return lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
        return scalar(node)

    def scalar(node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and node.id in _JSON_WORDS:
            return _JSON_WORDS[node.id]
        try:
            match node:
                case ast.BinOp(op=ast.Div(), left=above, right=below):
                    value = ast.literal_eval(above) / ast.literal_eval(below)
                case _:
                    value = ast.literal_eval(node)
            json.dumps(value)  # bytes, sets, complex numbers and thousands of digits cannot be stored
        except (ValueError, TypeError, ArithmeticError):
            written = lines[node.lineno - 1][node.col_offset :][:60].decode(errors="ignore")
            cause = f"what starts with `{written}` is not a plain value. A table is never executed: write the result."
            raise _NotALiteral(f"{name}:{node.lineno}: {cause}") from None
        if isinstance(value, str):
            return document.text(value.replace("\\/", "/"), node.lineno)  # JSON may escape a slash
        return value

    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError) as error:
        raise _NotALiteral(f"{name}:{getattr(error, 'lineno', None) or 1}: {error.args[0]}.") from None
    match statements:
        case [ast.Expr(value=root) | ast.Assign(value=root) | ast.AnnAssign(value=ast.expr() as root)]:
            document.value = convert(root, ())
            return document
    raise _NotALiteral(f"{name}:{statements[-1].lineno}: expected one table and nothing after it.")


def _bounded_yaml(name: str) -> YAML:
    """Returns a YAML parser that stops at the size and depth limits.

    The stock parser would read the whole file first."""
    read = Document(name)

    class BoundedComposer(Composer):
        nesting = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            read.grow(1, self.nesting, self.parser.peek_event().start_mark.line + 1)
            self.nesting += 1
            node = super().compose_node(parent, index)
            self.nesting -= 1
            return node

    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = BoundedComposer
    return yaml


def _parse_yaml(text: str, name: str) -> Document:
    document = Document(name)
    yaml = _bounded_yaml(name)

    def convert(node: Any, path: KeyPath) -> Any:
        line = node.start_mark.line + 1
        document.note(path, line)
        if isinstance(node, SequenceNode):
            return [convert(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return mapping(node, path)
        written = document.text(node.value, line)
        kind = str(node.tag).rpartition(":")[2]
        is_name = path[-1:] in _NAME_KEYS and not (kind == "null" and written)
        if is_name or kind not in ("int", "float", "bool", "null"):  # dates and tags never become objects
            return written
        if len(written) > _MAX_DIGITS:
            document.refuse(line, f"a value of {len(written):,} characters is too long for a number.")
        try:
            return yaml.constructor.construct_object(node)
        except (ValueError, LookupError, ArithmeticError):
            document.refuse(line, f"{written[:60]!r} is not a valid {kind}.")

    def mapping(node: Any, path: KeyPath) -> dict[str, Any]:
        for key, _ in node.value:
            if not isinstance(key, ScalarNode):
                document.refuse(key.start_mark.line + 1, "a key must be a word, not a list or a mapping.")
        own = [(key.value, key.start_mark.line + 1, item) for key, item in node.value if key.value != "<<"]
        merged = _mapping(document, path, own, convert)
        for item in (item for key, item in node.value if key.value == "<<"):
            document.grow(1, 0, item.start_mark.line + 1)
            for base in item.value if isinstance(item, SequenceNode) else [item]:
                if not isinstance(base, MappingNode):
                    document.refuse(base.start_mark.line + 1, "`<<` takes a mapping.")
                for key, value in convert(base, path).items():
                    merged.setdefault(key, value)
        return merged

    try:
        roots = [root for root in yaml.compose_all(text.replace("\t", " ")) if root.value != ""]
        if len(roots) > 1:
            raise InputError(f"{name}:{roots[1].start_mark.line + 1}: a second YAML document starts here. Keep one.")
        document.value = convert(roots[0], ()) if roots else None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        within = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{name}:{mark.line + 1}: is not valid YAML: {error.problem}{within}.") from None
    except (AssertionError, KeyError):  # ruamel raises these for an unsupported YAML version
        raise InputError(f"{name}: its %YAML line names a version other than 1.1 and 1.2. Remove the line.") from None
    except (YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{name}: is not a YAML, JSON or Python table: {str(error).splitlines()[0]}.") from None
    return document
