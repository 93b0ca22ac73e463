"""Undoes the changes that Markdown, editors and word processors make to a pasted table. Quoted text is kept."""

import re
import textwrap

_INVISIBLE = str.maketrans("", "", "\u200b\ufeff")
_LOOKALIKES = {"\u00a0": " ", "\u2212": "-"}
_FENCE = re.compile(r"```\w*")


def _quoted(straight: str, curly: str) -> str:
    """Returns a pattern for a string in straight or curly quotes.

    No match extends past the next opening quote, which keeps the search time linear."""
    marks = straight + curly
    inside = rf"(?:[^{marks}\n]|(?<=\w)[{marks}](?=\w))*"
    return rf"{straight}[^{straight}\n]*{straight}|[{marks}]{inside}[{marks}]"


_DOUBLE = _quoted('"', "\u201c\u201d")
_SINGLE = _quoted("'", "\u2018\u2019")
_STRING_OR_LOOKALIKE = re.compile(
    rf"(?<![^\s:,\[{{(=])(?:(?P<double>{_DOUBLE})|(?P<single>{_SINGLE}))(?![^\s:,\]}})#])|[{''.join(_LOOKALIKES)}]"
)


def as_typed(text: str) -> str:
    """Returns the text without code fences, curly quotes and lookalike characters. Line numbers do not change."""
    text = _STRING_OR_LOOKALIKE.sub(_plain, text.translate(_INVISIBLE))
    return textwrap.dedent("\n".join(map(_plain_line, text.split("\n"))))


def _plain(found: re.Match[str]) -> str:
    if found.lastgroup is None:
        return _LOOKALIKES[found[0]]
    quote = '"' if found.lastgroup == "double" else "'"
    return quote + found[0][1:-1] + quote


def _plain_line(line: str) -> str:
    content = line.lstrip(" \t")
    if not content or _FENCE.fullmatch(content):
        return ""
    indent = line[: -len(content)].expandtabs(4)
    return indent + ("#" + content[2:] if content.startswith("//") else content)
