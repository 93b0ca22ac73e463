"""Writes a table as YAML, with a line for each key and each phase."""

import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ruamel.yaml import YAML


def table_lines(values: Mapping[str, Any], comment: Callable[[str], str | None] = lambda key: None) -> Iterator[str]:
    def line(key: str, value: object) -> str:
        return _flow({key: value})[1:-1] + (f"  # {text}" if (text := comment(key)) else "")

    for key, value in values.items():
        if key == "phases":
            yield from ["phases:", *(f"  - {_flow(phase)}" for phase in value)]
        elif key == "every_phase":
            yield from ["every_phase:", *(f"  {line(name, it)}" for name, it in value.items())]
        else:
            yield line(key, value)


def _flow(value: object) -> str:
    yaml = YAML(typ="safe", pure=True)
    stream = io.StringIO()
    yaml.default_flow_style = True
    yaml.width = 2**20
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, stream)
    return stream.getvalue().strip()
