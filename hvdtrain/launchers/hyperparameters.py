"""Turns SageMaker's hyperparameters into training flags.

The service passes every value as a string. Depending on the client, that is plain text, JSON or a Python repr.
"""

import ast
import json
from collections.abc import Mapping
from pathlib import Path

from hvdtrain.errors import InputError

_SAGEMAKER_PREFIXES = ("sagemaker_", "_tuning_")
_NOTHING = ("", "none", "null")


def training_flags(hyperparameters: Mapping[str, object], scratch: Path) -> list[str]:
    """Returns the hyperparameters as flags. An inline table is written to a file in `scratch`."""
    flags = []
    for key, raw in hyperparameters.items():
        name = key.strip().lstrip("-")
        text = _unquoted(raw)
        if name.startswith(_SAGEMAKER_PREFIXES) or text.lower() in _NOTHING:
            continue
        if name == "strategy" and (text.startswith(("[", "{")) or "\n" in text):
            (table := scratch / "strategy.yaml").write_text(text, encoding="utf-8")
            text = str(table)
        elif isinstance(items := _literal(text), list | tuple) and text.startswith(("[", "(")):
            text = ",".join(map(str, items))
        elif text.lower() in ("true", "false"):
            text = text.lower()
        if not name or "\0" in name + text:
            raise InputError(f"the hyperparameter {key!r} cannot be a flag.")
        flags.append(f"--{name}={text}")
    return flags


def _unquoted(value: object) -> str:
    text = value.strip() if isinstance(value, str) else json.dumps(value)
    inner = _literal(text) if text.startswith(("'", '"')) else None
    return inner.strip() if isinstance(inner, str) else text


def _literal(text: str) -> object:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return None
