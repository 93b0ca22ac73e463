"""Audits a source, and writes the findings as two CSV files and a page."""

import base64
import math
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from hvdtrain.atomic import write_atomically
from hvdtrain.cluster.connect import Cluster
from hvdtrain.csv_text import csv_text
from hvdtrain.datasets.files import File
from hvdtrain.datasets.imagenet import display_name
from hvdtrain.datasets.inspection import find_shard_folders
from hvdtrain.datasets.locks import writing
from hvdtrain.datasets.modes import Readers
from hvdtrain.datasets.prepare.freshness import files_on_disk
from hvdtrain.datasets.prepare.settings import given_source
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.datasets.sources.source import Source
from hvdtrain.errors import InputError
from hvdtrain.metrics.findings import thumbnail
from hvdtrain.models.pretrained import load_pretrained
from hvdtrain.serving.audit.findings import judge_labels, near_copies
from hvdtrain.serving.embedding import embed_images, read_files
from hvdtrain.serving.options import AuditOptions
from hvdtrain.tasks.features import unit_length
from hvdtrain.terminal import warn

_LABELS = "source,label,suggested,confidence,split"
_DUPLICATES = "source,copy_of,similarity,label,copy_label,split,copy_split"
_STARTS = {
    "labels.csv": _LABELS,
    "duplicates.csv": _DUPLICATES,
    "report.html": "<!doctype html><!-- hvdtrain audit -->",
}
_MOST_PICTURES = 200
_FIX = "Choose another --out."


class _Image(NamedTuple):
    name: str
    label: str
    split: str
    file: File


def audit(whole: Path | None, options: AuditOptions, cluster: Cluster) -> dict[str, Any]:
    """Returns the counts of the findings. All ranks must call it."""
    out = options.out
    assert out
    source = _open(whole, options)
    if cluster.rank == 0:
        _prepare_folder(out, source)
    listed = [(sample, split) for split, samples in source.splits.items() for sample in samples]
    listed.sort(key=lambda pair: pair[0].file.position)
    trained = cluster.broadcast(load_pretrained(options.pretrained) if cluster.rank == 0 else None)
    assert trained
    readable = []
    rows = []
    errors = []
    read = read_files([sample.file for sample, _ in listed])
    for batch in embed_images(trained, cluster, len(listed), read, options.batch_size):
        if cluster.rank == 0:
            readable += [listed[number] for number in batch.numbers]
            rows.append(unit_length(batch.features))
            errors += batch.errors
    if cluster.rank > 0:
        return {}
    if not readable:
        raise InputError(f"no image can be read, as in {errors[0]}")
    for error in errors[:20]:
        warn(f"skipped {error}")

    names = source.class_names
    images = [_Image(sample.name, names[sample.label], split, sample.file) for sample, split in readable]
    features = np.concatenate(rows)
    with cluster.pulse.doing("comparing the features", slow=True):
        copies = near_copies(features, options.similarity)
        verdicts = judge_labels(features, np.array([sample.label for sample, _ in readable]), copies)
    ranked = [
        (images[row], names[verdicts.suggested[row]], None if math.isnan(it := verdicts.confidence[row]) else float(it))
        for row in np.argsort(-verdicts.confidence, kind="stable")
    ]
    pairs = [(images[it.other], images[it.row], it.similarity) for it in copies]
    doubtful = [row for row in ranked if row[1] != row[0].label]
    counts = {
        "images": len(images),
        "doubtful": len(doubtful),
        "unjudged": int(np.isnan(verdicts.confidence).sum()),
        "duplicates": len(pairs),
        "unreadable": len(errors),
    }
    label_rows = [(it.name, it.label, suggested, sure, it.split) for it, suggested, sure in ranked]
    copy_rows = [(a.name, b.name, similarity, a.label, b.label, a.split, b.split) for a, b, similarity in pairs]
    page = _page(counts=counts, doubtful=doubtful, pairs=pairs, errors=errors, options=options)
    with writing(out, _FIX):
        write_atomically(out / "labels.csv", csv_text([_LABELS.split(","), *label_rows]))
        write_atomically(out / "duplicates.csv", csv_text([_DUPLICATES.split(","), *copy_rows]))
        write_atomically(out / "report.html", page)
    return counts | {"report": str(out / "report.html")}


def _open(whole: Path | None, options: AuditOptions) -> Source:
    if whole and (folders := find_shard_folders(whole)):
        whole = folders[0].path
    given = given_source(whole, options.train, options.validation)
    columns = ColumnNames(options.path_column, options.label_column, options.class_columns)
    source = open_source(given, options.layout, options.label_base, columns)
    if source.label_sets is not None:
        raise InputError(f"{whole or options.train}: has several labels an image, and `audit` judges one.")
    return source


def _prepare_folder(out: Path, source: Source) -> None:
    """A data set's own list is often called labels.csv too, and must not be replaced."""
    with writing(out, _FIX):
        for name, start in _STARTS.items():
            if (out / name).exists() and not (out / name).read_bytes().startswith(start.encode()):
                raise InputError(f"{out / name}: was not written by `audit`, and would be replaced. {_FIX}")
        if not out.exists():
            out.mkdir(parents=True)
            Readers.of(files_on_disk(source), out).restrict(out)  # the page holds some of the pictures


def _page(**values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {
        "display_name": display_name,
        "thumbnail": lambda file: base64.b64encode(thumbnail(file.read(), 160) or b"").decode(),
        "thousands": "{:,}".format,
    }
    return templates.get_template("page.html").render(most=_MOST_PICTURES, **values)
