"""Converts a source into shuffled shards at several image sizes.

The shards depend only on the source, the settings, and any earlier assignment of its images to train and validation.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdtrain.atomic import atomic_file, write_atomically
from hvdtrain.datasets.census import Census
from hvdtrain.datasets.images import MAX_SIDE
from hvdtrain.datasets.left_out import LeftOut
from hvdtrain.datasets.locks import locked_folder
from hvdtrain.datasets.modes import Readers
from hvdtrain.datasets.paths import require_local
from hvdtrain.datasets.prepare import destination, freshness, uploading
from hvdtrain.datasets.prepare.copies import Pictures, group_copies, without_copies
from hvdtrain.datasets.prepare.drawing import cut_validation, random_key, shuffle, usual_validation_share
from hvdtrain.datasets.prepare.earlier_cuts import EarlierCuts
from hvdtrain.datasets.prepare.spool import (
    WRITE_FIX,
    Chunk,
    Converted,
    ShardTask,
    convert_chunk,
    forget_chunks,
    make_jpegs,
    make_records,
    read_jpeg,
    write_shard,
)
from hvdtrain.datasets.prepare.workers import RunTasks, local_workers, usable_cores
from hvdtrain.datasets.shards.index import Index, ShardScan, join_scans, save_index
from hvdtrain.datasets.shards.manifest import Manifest, load_manifest
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.opening import Given, open_source, with_unlabelled
from hvdtrain.datasets.sources.source import Sample, Source
from hvdtrain.errors import InputError
from hvdtrain.stores.path import StorePath
from hvdtrain.strategy.table import UNLABELLED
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
    unlabelled: Path | None = None,
    seed: int = 0,
    val_fraction: float = 0,
    needs_validation: bool = False,
    max_skipped: float = DEFAULT_MAX_SKIPPED,
    layout: str | None = None,
    label_base: int | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    class_columns: Sequence[str] = (),
    white: int | None = None,
    earlier_set: Path | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    run_tasks: RunTasks | None = None,
) -> Manifest:
    """Writes the source to `dest` as shards, and returns the manifest.

    An interrupted run is resumed, and nothing is done if `dest` is already finished.

    When a validation split is cut, each image stays in the split that it had before, either in `earlier_set` or in the
    last cut of this source. `earlier_set` defaults to the set that is being replaced.

    If `run_tasks` is given, it runs the tasks in place of the local worker processes.
    """
    sizes = sorted(set(sizes))
    paths = [source] if isinstance(source, Path) else list(source.values())
    every_path = [*paths, unlabelled] if unlabelled else paths
    _check_arguments(every_path, dest, sizes)
    if earlier_set and not load_manifest(earlier_set):
        raise InputError(f"--earlier_set {earlier_set}: holds no set that `hvdtrain prepare` wrote.")
    say(f"Listing {' and '.join(map(str, every_path))}")
    columns = ColumnNames(path_column, label_column, class_columns)
    found = open_source(source, layout, label_base, columns) if paths else None
    found = with_unlabelled(found, unlabelled) if unlabelled else found
    assert found
    if val_fraction and not paths:
        raise InputError("--val_fraction cuts from labelled images, and there are none.")
    if VALIDATION in found.splits and val_fraction:
        raise InputError("the source has a validation split of its own. Leave out --val_fraction.")
    asked_fraction = val_fraction
    if needs_validation and not val_fraction and VALIDATION not in found.splits:
        val_fraction = usual_validation_share(found)
    census = Census.of_source(found)
    say("\n".join(census.lines()))
    for note in census.notes:
        warn(note)
    if TRAIN in found.splits and VALIDATION not in found.splits and not val_fraction:
        warn("there is no validation split. --val_fraction 0.05 would cut one from train.")
    splits = {
        split: sorted(samples, key=lambda sample: sample.file.position) for split, samples in found.splits.items()
    }
    in_reading_order = replace(found, splits=splits)
    files = freshness.files_on_disk(in_reading_order)
    probes = _probe(splits, sizes)
    planned = Manifest(
        freshness.signature_of(found, sizes, seed, val_fraction, white, [content for content, _ in probes]),
        found.layout,
        sizes,
        seed,
        census.counts,
        list(found.class_names),
        skipped=[],
        left_out=found.left_out,
        val_fraction=float(val_fraction),
        white=white,
        stamp=freshness.stamp_of(files),
    )
    if not overwrite and (manifest := freshness.finished_set(dest, in_reading_order, planned)):
        say(f"{dest} is already prepared.")
        return manifest

    replaced = load_manifest(dest)
    if replaced and replaced.seed == seed and (not asked_fraction or replaced.val_fraction in (None, val_fraction)):
        earlier_set = earlier_set or dest
    earlier = EarlierCuts.of(paths, seed, asked_fraction, earlier_set)
    count = sum(census.counts.values())
    expected_bytes = count * sum(size for _, size in probes) // max(1, len(probes))
    workers = workers or min(usable_cores(), math.ceil(count / _IMAGES_WORTH_A_WORKER))
    if_busy = _refusal(f"{dest}: another `prepare` is writing here.")

    def build_in(folder: Path) -> Manifest:
        with ExitStack() as stack:
            stack.enter_context(locked_folder(folder, WRITE_FIX, if_busy))
            destination.check(folder, planned, overwrite, expected_bytes)
            readers = Readers.of(files, folder)
            spool = destination.begin(folder, planned, overwrite, readers)
            if not (manifest := destination.built_set(folder)):
                run = run_tasks or stack.enter_context(local_workers(workers))
                manifest = _build(run, spool, folder, in_reading_order, planned, max_skipped, earlier)
            destination.move_into_place(folder, manifest, readers)
            return manifest

    if isinstance(dest, StorePath):
        return uploading.build_and_upload(dest, planned, overwrite, build_in, if_busy)
    return build_in(dest)


def _build(
    run: RunTasks,
    spool: Path,
    dest: Path,
    source: Source,
    planned: Manifest,
    max_skipped: float,
    earlier: EarlierCuts,
) -> Manifest:
    samples = [sample for group in source.splits.values() for sample in group]
    converted = _convert(run, spool, samples, source, planned)
    ends = np.cumsum([len(group) for group in source.splits.values()])
    rows = dict(zip(source.splits, np.split(np.arange(len(samples)), ends[:-1]), strict=True))
    is_skipped = converted.extents[:, 0, 2] == 0
    try:
        _check_skipped(spool, converted.skipped, {split: is_skipped[own] for split, own in rows.items()}, max_skipped)
    except InputError:
        # The next run keeps the rest of the work, but must retry the skipped images, because the error may have been
        # temporary.
        destination.discard_shards(dest)
        forget_chunks(spool, set(converted.extents[is_skipped, 0, 0].tolist()))
        raise
    rows = {split: own[~is_skipped[own]] for split, own in rows.items()}
    pictures = Pictures(
        converted.digests, converted.thumbnails, lambda row: read_jpeg(spool, converted.extents[row, -1])
    )
    copies: list[LeftOut] = []
    if planned.val_fraction:
        rows |= _cut(dest, source, rows[TRAIN], pictures, converted, planned, earlier)
    for split in (UNLABELLED,) if planned.val_fraction else (TRAIN, UNLABELLED):
        if split in rows and VALIDATION in rows:
            rows[split], found = without_copies(samples, pictures, rows[split], rows[VALIDATION])
            copies += found
    _warn_of_emptied_classes(source, samples, rows)
    white = max(converted.whites, default=None)
    shuffled = {split: converted.extents[shuffle(samples, own, planned.seed)] for split, own in rows.items()}
    index = Index({}, planned.class_names, source.label_sets, white)
    _write_shards(run, spool, destination.new_set_folder(dest), shuffled, planned.sizes, index)
    manifest = replace(
        planned,
        splits={split: len(own) for split, own in rows.items()},
        skipped=converted.skipped,
        left_out=[*planned.left_out, *copies],
        white=white,
        contents=freshness.contents_of(samples, converted.digests.tolist()),
    )
    return destination.seal(dest, manifest)


def _convert(run: RunTasks, spool: Path, samples: list[Sample], source: Source, planned: Manifest) -> Converted:
    by_label = [*(source.label_sets or source.class_names), ""]  # the last is for the label -1, which means none
    step = min(max(len(samples) // 64, 64), 512)
    groups = [samples[start : start + step] for start in range(0, len(samples), step)]
    chunks = [
        Chunk(spool, number, group, [by_label[sample.label] for sample in group], planned.sizes, planned.white)
        for number, group in enumerate(groups)
    ]
    results = _run_chunks(run, "Resizing", chunks)
    if white := max((white for result in results for white in result.whites), default=None):
        say(f"Images of more than 8 bits are scaled with {white} as white.")
        due = [replace(chunk, white=white) for chunk in chunks if set(results[chunk.number].whites) - {white}]
        for chunk, result in zip(due, _run_chunks(run, "Rescaling", due) if due else [], strict=True):
            results[chunk.number] = result
    return Converted.joined(results)


def _run_chunks(run: RunTasks, title: str, chunks: list[Chunk]) -> list[Converted]:
    amounts = (len(chunk.samples) for chunk in chunks)
    with Progress(title, sum(len(chunk.samples) for chunk in chunks)) as progress:
        return run(convert_chunk, chunks, lambda: progress.advance(next(amounts, 0)))


def _cut(
    dest: Path,
    source: Source,
    rows: np.ndarray,
    pictures: Pictures,
    converted: Converted,
    planned: Manifest,
    earlier: EarlierCuts,
) -> dict[str, np.ndarray]:
    """Cuts a validation split from the training rows, and returns the rows of each split.

    The cut is saved beside the shards, so that a resumed run writes the remaining shards with the same cut.
    """
    assert planned.val_fraction
    samples = source.splits[TRAIN]
    digests = converted.digests[: len(samples)]
    saved = destination.new_set_folder(dest) / "sides.npy"
    if not saved.exists():
        # A picture's random key comes from its largest file, so that adding a smaller copy later does not change its
        # split.
        largest_first = rows[np.lexsort((converted.digests[rows], -converted.file_sizes[rows]))]
        groups = group_copies(pictures, largest_first)
        keys = [random_key("cut", planned.seed, converted.digests.item(group[0])) for group in groups]
        sides = cut_validation(source, groups, keys, planned.val_fraction, earlier.sides(samples, digests))
        with atomic_file(saved) as file:
            np.save(file, sides)
    sides = np.load(saved)
    earlier.save(samples, digests, sides, planned.signature)
    cut = {TRAIN: np.flatnonzero(sides == 0), VALIDATION: np.flatnonzero(sides == 1)}
    say(f"Cut {len(cut[VALIDATION]):,} of {len(rows):,} images for validation.")
    return cut


def _warn_of_emptied_classes(source: Source, samples: list[Sample], rows: dict[str, np.ndarray]) -> None:
    kept = replace(source, splits={split: [samples[row] for row in own.tolist()] for split, own in rows.items()})
    said = Census.of_source(source).notes
    for note in Census.of_source(kept).notes:
        if note not in said:
            warn(note)


def _write_shards(
    run: RunTasks,
    spool: Path,
    dest: Path,
    splits: dict[str, np.ndarray],
    sizes: Sequence[int],
    index: Index,
) -> None:
    """Writes the shards and the index of every size. `index` supplies all of the index's fields except the splits."""
    tasks = []
    owners = []
    for split, extents in splits.items():
        total = min(math.ceil(len(extents) / _RECORDS_A_SHARD), _MAX_SHARDS)
        for number, part in enumerate(np.array_split(extents, total)):
            for column, size in enumerate(sizes):
                tasks.append(ShardTask(spool, dest / str(size) / f"{split}-{number:05}-of-{total:05}", part[:, column]))
                owners.append((size, split))
    with Progress("Writing shards", len(tasks)) as progress:
        results = run(write_shard, tasks, progress.advance)
    scans: dict[tuple[int, str], list[ShardScan]] = defaultdict(list)
    for owner, scan in zip(owners, results, strict=True):
        scans[owner].append(scan)
    for size in sizes:
        save_index(dest / str(size), replace(index, splits={split: join_scans(scans[size, split]) for split in splits}))


def _probe(splits: dict[str, list[Sample]], sizes: Sequence[int]) -> list[tuple[bytes, int]]:
    """Converts the first few readable images, and returns each file's contents with the byte size of its records."""
    probes = []
    for sample in next(iter(splits.values()))[:_PROBED_IMAGES]:
        with suppress(InputError):
            content = sample.file.read()
            probes.append((content, sum(map(len, make_records(sample, make_jpegs(sample, content, sizes), "")))))
    return probes


def _check_arguments(sources: Sequence[Path], dest: Path, sizes: Sequence[int]) -> None:
    if not sizes or not 1 <= min(sizes) <= max(sizes) <= MAX_SIDE:
        raise InputError(f"sizes must be from 1 to {MAX_SIDE:,} pixels, as in --sizes 160,320.")
    for path in sources if isinstance(dest, StorePath) else [*sources, dest]:
        require_local(path)
    if any(dest.resolve().is_relative_to(source.resolve()) for source in sources):
        raise InputError(f"{dest}: lies inside the source, which `prepare` never changes. Choose a folder outside it.")


def _check_skipped(spool: Path, skipped: list[str], is_skipped: dict[str, np.ndarray], max_skipped: float) -> None:
    for message in skipped[:_SKIPPED_SHOWN]:
        warn(f"skipped {message}")
    for split, rows in is_skipped.items():
        lost = int(rows.sum())
        if lost == len(rows) or lost > max(1, max_skipped * len(rows)) or (lost and not max_skipped):
            write_atomically(spool / "skipped.txt", "\n".join(skipped) + "\n")
            raise InputError(
                f"{lost:,} of {len(rows):,} {split} images cannot be read, more than the {max_skipped * 100:g}% "
                f"allowed. {spool / 'skipped.txt'} lists them. Repair them, or raise --max_skipped."
            )


def _refusal(message: str) -> Callable[[], None]:
    def refuse() -> None:
        raise InputError(f"{message} Wait for it, or choose another folder.")

    return refuse
