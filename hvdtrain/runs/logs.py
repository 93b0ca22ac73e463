"""Writes hvd_train.txt and metrics.jsonl. Users parse both files, so their line formats must not change."""

import json
import math
import re
from pathlib import Path
from typing import Any

from hvdtrain.atomic import write_atomically
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.records import read_records

Record = dict[str, Any]

_ALSO_SCORED = "  also scored, "
_START = re.compile(r"^hvdtrain \S+: (.+) on \d+ rank", re.MULTILINE)
_LOGGED_STEP = re.compile(r"Log @(train|eval): .*?steps?@ *(\d+)")


def metrics_line(record: Record) -> str:
    """Returns a record as one line of JSON. NaN and infinity are written as null, because JSON has neither."""
    finite = {key: None if isinstance(it, float) and not math.isfinite(it) else it for key, it in record.items()}
    return json.dumps(finite) + "\n"


def text_line(record: Record) -> str | None:
    r: Record = {key: math.nan if value is None else value for key, value in record.items()}
    if r["kind"] == "train":
        return (
            f"Log @train: steps@{r['step']} epoch@{r['epoch']:.1f} im/s@{r['images_per_second']:.2f} "
            f"loss@{r['loss']:.3f} total_loss@{r['total_loss']:.3f} lr@{r['lr']:.5f} bs@{r['batch_size']} "
            f"sz@{r['image_size'][0]} top5@{r.get('top5', math.nan):.4f} tm@{r['seconds']:.2f}"
        )
    if r["kind"] == "eval":
        return (
            f"Log @eval: count@{r['number']:5d} step@{r['step']:5d} top1@{100 * r['top1']:6.3f} "
            f"top5@{100 * r['top5']:6.2f} loss@{r['loss']:6.2f} time@{r['time']}"
        ) + "".join(f"\n{_ALSO_SCORED}{line}" for line in other_scores(record))
    return None


def other_scores(evaluation: Record) -> list[str]:
    """Returns an evaluation's extra log lines.

    There is one for multi-label metrics, one for the raw weights if averaged weights were evaluated, and one for each
    named set.
    """
    others = {"the raw weights": evaluation.get("raw"), **evaluation.get("sets", {})}
    own = [f"mAP {evaluation['map']:.2%}, F1 {evaluation['f1']:.2%}"] if "map" in evaluation else []
    return own + [
        f"{name}: {'mAP ' + format(it['map'], '.2%') + ', ' if 'map' in it else ''}top-1 {it['top1']:.2%}, "
        f"top-5 {it['top5']:.2%} on {it['count']:,} samples"
        for name, it in others.items()
        if it
    ]


def logged_strategy(folder: RunFolder) -> str | None:
    """Returns the `--strategy` of the run's latest start."""
    text = folder.text_log.read_text(errors="replace") if folder.text_log.exists() else ""
    return next(reversed(_START.findall(text)), None)


def rewind_logs(folder: RunFolder, tail: list[Record]) -> None:
    """Makes both logs end with a checkpoint's records, so that no step is repeated or missing."""
    records = _records_before(folder, tail[0]["step"]) + tail if tail else []
    wanted = {(record["kind"], record["step"]): line for record in records if (line := text_line(record))}
    old = folder.text_log.read_text(errors="replace").split("\n")[:-1] if folder.text_log.exists() else []
    lines = []
    for line in old:
        if line.startswith(_ALSO_SCORED):  # these lines are rewritten together with their evaluation's line
            continue
        if not (logged := _LOGGED_STEP.match(line)):
            lines.append(line)
        elif (key := (logged[1], int(logged[2]))) in wanted:
            lines.append(wanted.pop(key))
    write_atomically(folder.text_log, "".join(line + "\n" for line in [*lines, *wanted.values()]))
    write_atomically(folder.metrics, "".join(map(metrics_line, records)))


def _records_before(folder: RunFolder, step: int) -> list[Record]:
    if not folder.metrics.exists():
        return []
    with folder.metrics.open(encoding="utf-8-sig", errors="replace") as lines:
        return [it for it in read_records(lines, folder.metrics, skip_damaged=True) if it["step"] < step]


def append(folder: RunFolder, log: Path, text: str) -> None:
    with folder.writing(log), log.open("a", errors="backslashreplace") as file:
        file.write(text)
