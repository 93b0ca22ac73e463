"""Computes a teacher's features once for each crop, and keeps them on disk for later epochs and runs."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.atomic import atomic_file
from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.images import UnreadableImage
from hvdtrain.datasets.locks import writing
from hvdtrain.datasets.modes import OWNER_ONLY
from hvdtrain.input.decoding import draw_crop, shrinks_for
from hvdtrain.input.loader import damaged_image
from hvdtrain.input.samples import teachers_crop, teachers_windows
from hvdtrain.locations import cache_dir
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.teacher import read_teacher
from hvdtrain.runs.checkpoint import weights_sha256
from hvdtrain.runs.job import Job
from hvdtrain.strategy.plan import PlannedPhase
from hvdtrain.tasks.feature_distillation import FeatureDistillation
from hvdtrain.tasks.features import FeatureExtractor, map_batches, unit_length
from hvdtrain.terminal import Progress

_VERSION = 1  # of the files, and of how their crops are drawn
_IMAGES_A_CALL = 32  # the same on any number of ranks, so that the features are too
_IMAGES_FOR_THE_MEAN = 8192
_FIX = "Make room, or set HVDTRAIN_CACHE to a folder that can hold the teacher's features."


class TeacherFeatures(NamedTuple):
    task: FeatureDistillation
    targets: dict[tuple[int, int], np.ndarray]  # by phase and crop: a row for each image, mapped from the disk


def teacher_features(job: Job, cluster: Cluster, on_progress: Callable[[], None]) -> TeacherFeatures:
    """Returns the features of every crop that the plan uses. All ranks must call it."""
    table = job.table
    assert table.teacher
    teacher: Pretrained = cluster.broadcast(read_teacher(table.teacher, None) if cluster.rank == 0 else None)
    view = teacher.view.model_copy(
        update={"image_size": table.teacher_size or teacher.view.image_size, "crop": "squash"}
    )
    teacher = replace(teacher, view=view)
    settings = {key: teacher.spec.to_json()[key] for key in ("normalisation", "options", "bn_epsilon")}
    identity = {"fingerprint": weights_sha256(teacher.tensors), **settings, "image_size": view.image_size}
    identity = json.loads(json.dumps(identity))  # as a checkpoint stores it
    precision = table.precision_on(cluster.device.is_gpu)
    extractor = None
    targets = {}
    for phase in job.plan.phases:
        first, last = (job.plan.at(step).epoch for step in (phase.start_step, phase.end_step - 1))
        for crop in sorted({teachers_crop(table, phase.settings, epoch) for epoch in range(first, last + 1)}):
            path = _path(job, phase, crop, identity | {"precision": precision, "code": teacher.fingerprint})
            if any(missing := cluster.allgather(not path.exists())):
                extractor = extractor or FeatureExtractor(teacher, cluster.device, _IMAGES_A_CALL, precision)
                is_writer = missing[cluster.rank] and cluster.local_rank == 0
                _compute(
                    job, phase, crop, extractor, view.image_size, cluster, path if is_writer else None, on_progress
                )
                cluster.barrier()
            targets[phase.index, crop] = np.load(path, mmap_mode="r")
    mean = next(iter(targets.values()))[:_IMAGES_FOR_THE_MEAN].mean(axis=0, dtype=np.float32)
    return TeacherFeatures(FeatureDistillation(np.asarray(mean), identity), targets)


def _path(job: Job, phase: PlannedPhase, crop: int, identity: dict[str, Any]) -> Path:
    """Names the file after all that its rows depend on. The student and its image size are not among that."""
    settings = phase.settings
    split = job.training_split(phase)
    assert split
    height, width = settings.image_size
    crops = settings.crop_area, settings.crop_aspect, settings.crop_canvas, width / height, job.table.seed, crop
    digest = hashlib.sha256(json.dumps([identity, split.fingerprint, crops]).encode()).hexdigest()
    return cache_dir() / "teachers" / f"v{_VERSION}-{digest[:32]}.npy"


def _compute(
    job: Job,
    phase: PlannedPhase,
    crop: int,
    extractor: FeatureExtractor,
    size: tuple[int, int],
    cluster: Cluster,
    path: Path | None,
    on_progress: Callable[[], None],
) -> None:
    split = job.training_split(phase)
    assert split

    def pixels(start: int) -> np.ndarray:
        indices = np.arange(start, min(start + _IMAGES_A_CALL, split.count))
        windows = teachers_windows(job.table, phase.settings, split, crop, indices)
        shrinks = shrinks_for(windows[:, 2:], size)
        images = np.empty((len(indices), *size, 3), np.uint8)
        for row, jpeg in enumerate(split.read(indices)):
            try:
                draw_crop(jpeg, windows[row].tolist(), int(shrinks[row]), 0, images[row])
            except UnreadableImage:
                raise damaged_image(split.locate(indices[row])) from None
        return images

    def features(images: np.ndarray) -> np.ndarray:
        return unit_length(extractor(images)).astype(np.float16)

    with ExitStack() as stack:
        file = None
        if path:
            stack.enter_context(writing(path.parent, _FIX))
            path.parent.mkdir(parents=True, exist_ok=True)
            OWNER_ONLY.restrict(path.parent)
            file = stack.enter_context(atomic_file(path))
            header = {"descr": "<f2", "fortran_order": False, "shape": (split.count, extractor.width)}
            np.lib.format.write_array_header_1_0(file, header)
        title = f"The teacher's features, crop {crop + 1}"
        progress = stack.enter_context(Progress(title, split.count)) if cluster.rank == 0 else None
        for rows in map_batches(cluster, range(0, split.count, _IMAGES_A_CALL), pixels, features):
            on_progress()
            if file:
                file.write(rows.tobytes())
            if progress:
                progress.advance(len(rows))
