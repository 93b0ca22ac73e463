"""Compares the settings in the runs' tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from hvdtrain.runs.report.recorded import RecordedRun

_RAMPS = ("lr", "momentum")


def settings_that_differ(runs: Sequence[RecordedRun]) -> Iterator[tuple[str, list[str], str | None]]:
    """Yields the name of each setting that differs, every run's value, and the value that most runs have, if any."""
    settings = [settings_of(run) for run in runs]
    for key in dict.fromkeys(key for own in settings for key in own):
        values = [own.get(key, "none") if own else "?" for own in settings]
        counts = Counter(value for value, own in zip(values, settings, strict=True) if own)
        if len(counts) > 1:
            yield key, values, next((value for value, count in counts.items() if 2 * count > counts.total()), None)


def settings_of(run: RecordedRun) -> dict[str, str]:
    """Returns the settings by the names that --set takes. A key that changes between phases gets several lines."""
    if run.table is None:
        return {}
    values = run.table.to_json()
    phases = values.pop("phases")
    last = run.table.phases[-1].epoch[1]
    found = {"--data_dir": str(run.summary.get("data_dir")), "epochs": _text(last), **dict(_flat(values))}
    for key in phases[0]:
        if key != "epoch":
            stretches = [list(group) for _, group in groupby(phases, lambda phase: phase[key])]  # noqa: B023
            lines = [(it[0]["epoch"][0], it[-1]["epoch"][1], _of_phase(key, it[0][key])) for it in stretches]
            is_plain = len(lines) == 1 and (key not in _RAMPS or len(phases) == 1 or phases[0][key] is None)
            found[f"phases.{key}"] = lines[0][2] if is_plain else "\n".join(f"{a:g}-{b:g}: {it}" for a, b, it in lines)
    return found


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict) and key != "class_weights":
            yield from _flat(value, f"{prefix}{key}.")
        elif key != "format":
            yield prefix + key, _of_phase(key, value)


def _of_phase(key: str, value: Any) -> str:
    if isinstance(value, list) and key in (*_RAMPS, "image_size"):
        return (" x " if key == "image_size" else " to ").join(dict.fromkeys(map(_text, value)))
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(it)}" for key, it in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
