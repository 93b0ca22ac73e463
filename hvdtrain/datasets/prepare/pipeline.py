"""Turns a source into shuffled shards at several sizes. The bytes depend only on the source and the settings."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdtrain.atomic import write_atomically
from hvdtrain.datasets.census import Census
from hvdtrain.datasets.images import MAX_SIDE
from hvdtrain.datasets.label_sets import Combinations
from hvdtrain.datasets.locks import locked_folder
from hvdtrain.datasets.paths import require_local
from hvdtrain.datasets.prepare import destination, uploading
from hvdtrain.datasets.prepare.drawing import cut_validation, lot, usual_validation_share
from hvdtrain.datasets.prepare.spool import (
    WRITE_FIX,
    Chunk,
    ShardTask,
    convert_chunk,
    forget_chunks,
    make_records,
    write_shard,
)
from hvdtrain.datasets.prepare.workers import RunTasks, local_workers, usable_cores
from hvdtrain.datasets.shards.index import Index, ShardScan, join_scans, save_index
from hvdtrain.datasets.shards.manifest import Manifest
from hvdtrain.datasets.shards.names import VALIDATION
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.copies import copies_across_splits
from hvdtrain.datasets.sources.opening import Given, open_source
from hvdtrain.datasets.sources.source import Sample, Source
from hvdtrain.errors import InputError
from hvdtrain.stores.path import StorePath
from hvdtrain.terminal import Progress, say, warn

DEFAULT_SIZES = (160, 320)
DEFAULT_MAX_SKIPPED = 0.01
_RECORDS_A_SHARD = 1024
_MAX_SHARDS = 1024
_IMAGES_WORTH_A_WORKER = 200
_PROBED_IMAGES = 8
_SKIPPED_SHOWN = 20


def prepare(
    source: Given,
    dest: Path,
    sizes: Sequence[int] = DEFAULT_SIZES,
    *,
    seed: int = 0,
    val_fraction: float = 0,
    needs_validation: bool = False,
    max_skipped: float = DEFAULT_MAX_SKIPPED,
    layout: str | None = None,
    label_base: int | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    class_columns: Sequence[str] = (),
    overwrite: bool = False,
    workers: int | None = None,
    run_tasks: RunTasks | None = None,
) -> Manifest:
    """Continues an interrupted run, and does nothing where DEST is finished. `run_tasks` replaces the local workers."""
    sizes = sorted(set(sizes))
    paths = [source] if isinstance(source, Path) else list(source.values())
    _check_arguments(paths, dest, sizes)
    say(f"Listing {' and '.join(map(str, paths))}")
    found = open_source(source, layout, label_base, ColumnNames(path_column, label_column, class_columns))
    if needs_validation and not val_fraction and VALIDATION not in found.splits:
        val_fraction = usual_validation_share(found)
    found = cut_validation(found, val_fraction, seed) if val_fraction else found
    census = Census.of_source(found)
    say("\n".join(census.lines()))
    for note in census.notes:
        warn(note)
    if VALIDATION not in found.splits:
        warn("there is no validation split. --val_fraction 0.05 would cut one from train.")
    splits = {
        split: sorted(samples, key=lambda sample: sample.file.position) for split, samples in found.splits.items()
    }
    probes = _probe(splits, sizes)
    signature = _signature(found, sizes, seed, probes)
    finished_set = uploading.uploaded_set if isinstance(dest, StorePath) else destination.finished_set
    if not overwrite and (manifest := finished_set(dest, signature)):
        say(f"{dest} is already prepared.")
        return manifest

    planned = Manifest(
        signature, found.layout, sizes, seed, census.counts, list(found.class_names), [], left_out=found.left_out
    )
    count = sum(census.counts.values())
    expected_bytes = count * sum(size for _, size in probes) // max(1, len(probes))
    workers = workers or min(usable_cores(), math.ceil(count / _IMAGES_WORTH_A_WORKER))
    if_busy = _refusal(f"{dest}: another `prepare` is writing here.")

    def build_in(folder: Path) -> Manifest:
        with ExitStack() as stack:
            stack.enter_context(locked_folder(folder, WRITE_FIX, if_busy))
            destination.check(folder, planned, overwrite, expected_bytes)
            spool = destination.begin(folder, planned, overwrite)
            if not (manifest := destination.built_set(folder)):
                run = run_tasks or stack.enter_context(local_workers(workers))
                manifest = _build(run, spool, folder, replace(found, splits=splits), planned, max_skipped)
            destination.move_into_place(folder, manifest)
            return manifest

    if isinstance(dest, StorePath):
        return uploading.build_and_upload(dest, planned, overwrite, build_in, if_busy)
    return build_in(dest)


def _build(run: RunTasks, spool: Path, dest: Path, source: Source, planned: Manifest, max_skipped: float) -> Manifest:
    extents, skipped = _convert(run, spool, source, planned)
    try:
        _check_skipped(spool, skipped, extents, max_skipped)
    except InputError:
        # The next run keeps the rest of the work, but must try these again: a chmod leaves the signature as it is.
        destination.discard_shards(dest)
        forget_chunks(spool, {int(chunk) for rows in extents.values() for chunk in rows[rows[:, 0, 2] == 0, 0, 0]})
        raise
    shuffled = {split: _shuffle(samples, extents[split], planned.seed) for split, samples in source.splits.items()}
    _write_shards(run, spool, destination.new_set_folder(dest), shuffled, planned, source.label_sets)
    counts = {split: len(rows) for split, rows in shuffled.items()}
    return destination.seal(dest, replace(planned, splits=counts, skipped=skipped))


def _convert(run: RunTasks, spool: Path, source: Source, planned: Manifest) -> tuple[dict[str, np.ndarray], list[str]]:
    splits, by_label = source.splits, source.label_sets or source.class_names
    samples = [sample for group in splits.values() for sample in group]
    step = min(max(len(samples) // 64, 64), 512)
    groups = [samples[start : start + step] for start in range(0, len(samples), step)]
    chunks = [
        Chunk(spool, number, group, [by_label[sample.label] for sample in group], planned.sizes)
        for number, group in enumerate(groups)
    ]
    amounts = iter(map(len, groups))
    with Progress("Resizing", len(samples)) as progress:
        results = run(convert_chunk, chunks, lambda: progress.advance(next(amounts, 0)))
    digests = zip(samples, (digest for result in results for digest in result.digests), strict=True)
    for note in copies_across_splits(splits, {sample.file: digest for sample, digest in digests if digest is not None}):
        warn(note)
    ends = np.cumsum([len(group) for group in splits.values()])
    extents = np.split(np.concatenate([result.extents for result in results]), ends[:-1])
    return dict(zip(splits, extents, strict=True)), [message for result in results for message in result.skipped]


def _shuffle(samples: Sequence[Sample], extents: np.ndarray, seed: int) -> np.ndarray:
    """Also drops the skipped images."""
    order = np.argsort(np.array([lot(sample, seed, "order") for sample in samples], np.uint64), kind="stable")
    return extents[order[extents[order, 0, 2] > 0]]


def _write_shards(
    run: RunTasks,
    spool: Path,
    dest: Path,
    splits: dict[str, np.ndarray],
    planned: Manifest,
    label_sets: Combinations | None,
) -> None:
    tasks, owners = [], []
    for split, extents in splits.items():
        total = min(math.ceil(len(extents) / _RECORDS_A_SHARD), _MAX_SHARDS)
        for number, part in enumerate(np.array_split(extents, total)):
            for column, size in enumerate(planned.sizes):
                tasks.append(ShardTask(spool, dest / str(size) / f"{split}-{number:05}-of-{total:05}", part[:, column]))
                owners.append((size, split))
    with Progress("Writing shards", len(tasks)) as progress:
        results = run(write_shard, tasks, progress.advance)
    scans: dict[tuple[int, str], list[ShardScan]] = defaultdict(list)
    for owner, scan in zip(owners, results, strict=True):
        scans[owner].append(scan)
    for size in planned.sizes:
        index = Index({split: join_scans(scans[size, split]) for split in splits}, planned.class_names, label_sets)
        save_index(dest / str(size), index)


def _probe(splits: dict[str, list[Sample]], sizes: Sequence[int]) -> list[tuple[bytes, int]]:
    """The first few readable images, each with the size of its records."""
    probes = []
    for sample in next(iter(splits.values()))[:_PROBED_IMAGES]:
        with suppress(InputError):
            content = sample.file.read()
            probes.append((content, sum(map(len, make_records(sample, content, "", sizes)))))
    return probes


def _signature(source: Source, sizes: Sequence[int], seed: int, probes: list[tuple[bytes, int]]) -> str:
    digest = hashlib.sha256(ascii((list(sizes), seed, list(source.class_names))).encode())
    if source.label_sets is not None:
        digest.update(ascii(source.label_sets).encode())
    for split, samples in source.splits.items():
        for sample in samples:
            size = None
            with suppress(InputError):
                size = sample.file.size
            digest.update(ascii((split, sample.name, sample.label, size)).encode())
    for content, _ in probes:
        digest.update(content)
    return digest.hexdigest()


def _check_arguments(sources: Sequence[Path], dest: Path, sizes: Sequence[int]) -> None:
    if not sizes or not 1 <= min(sizes) <= max(sizes) <= MAX_SIDE:
        raise InputError(f"sizes must be from 1 to {MAX_SIDE:,} pixels, as in --sizes 160,320.")
    for path in sources if isinstance(dest, StorePath) else [*sources, dest]:
        require_local(path)
    if any(dest.resolve().is_relative_to(source.resolve()) for source in sources):
        raise InputError(f"{dest}: lies inside the source, which `prepare` never changes. Choose a DEST outside it.")


def _check_skipped(spool: Path, skipped: list[str], extents: dict[str, np.ndarray], max_skipped: float) -> None:
    for message in skipped[:_SKIPPED_SHOWN]:
        warn(f"skipped {message}")
    for split, rows in extents.items():
        lost = int((rows[:, 0, 2] == 0).sum())
        if lost == len(rows) or lost > max(1, max_skipped * len(rows)) or (lost and not max_skipped):
            write_atomically(spool / "skipped.txt", "\n".join(skipped) + "\n")
            raise InputError(
                f"{lost:,} of {len(rows):,} {split} images cannot be read, more than the {max_skipped * 100:g}% "
                f"allowed. {spool / 'skipped.txt'} lists them. Repair them, or raise --max_skipped."
            )


def _refusal(message: str) -> Callable[[], None]:
    def refuse() -> None:
        raise InputError(f"{message} Wait for it, or choose another DEST.")

    return refuse
