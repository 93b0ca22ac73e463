"""Reads, decodes, crops and augments training images. This code runs in the workers, and does not use TensorFlow."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hvdtrain.datasets.images import UnreadableImage
from hvdtrain.datasets.shards.records import RecordReader
from hvdtrain.errors import InputError
from hvdtrain.input.augmentation.crops import Crop
from hvdtrain.input.augmentation.effects import UserAugmentation, apply_effects, needs_host
from hvdtrain.input.batch_memory import BatchMemory
from hvdtrain.input.caches.host import HostCache
from hvdtrain.input.caches.slots import NO_SLOT
from hvdtrain.input.decoding import cut, decode_flawless, draw_crop, resize_into
from hvdtrain.strategy.table import Phase


class Task(NamedTuple):
    """A unit of work for a worker: some consecutive rows of one batch."""

    phase: int
    buffer: int
    first_row: int
    addresses: np.ndarray
    crops: np.ndarray  # the columns of `Crop`
    effects: np.ndarray


@dataclass
class Loader:
    phases: tuple[Phase, ...]
    readers: list[RecordReader]  # for each phase
    caches: dict[int, HostCache]  # by phase
    memory: BatchMemory
    device_augments: bool

    def __post_init__(self) -> None:
        self._augments = [UserAugmentation(phase.augment) if phase.augment else None for phase in self.phases]

    def load(self, task: Task) -> None:
        self.leave_phases_before(task.phase)
        settings = self.phases[task.phase]
        reader = self.readers[task.phase]
        cache = self.caches.get(task.phase)
        images = self.memory.view(task.buffer, (len(task.crops), *settings.image_size, 3), task.first_row)
        missing = cache.draw_crops(task.crops, images) if cache else np.arange(len(images))
        for row, jpeg in zip(missing.tolist(), reader.read(task.addresses[missing]), strict=True):
            try:
                _from_jpeg(jpeg, cache, Crop(*task.crops[row].tolist()), images[row])
            except UnreadableImage:
                raise damaged_image(reader.locate(task.addresses[row])) from None
        if needs_host(settings, self.device_augments):
            for image, draws in zip(images, task.effects, strict=True):
                image[:] = apply_effects(settings, image, draws, self.device_augments, self._augments[task.phase])

    def leave_phases_before(self, phase: int) -> None:
        """Drops the caches of earlier phases. A cache's memory is freed when the host's last process drops it."""
        for earlier in range(phase):
            self.caches.pop(earlier, None)

    def descriptors(self) -> list[int]:
        """Returns the file descriptors that a worker process must inherit."""
        files = [self.memory.file, *(cache.file for cache in self.caches.values())]
        return [file.descriptor for file in files if file]


def damaged_image(place: str) -> InputError:
    return InputError(
        f"{place}: the image is damaged and cannot be decoded. "
        "`hvdtrain prepare` makes a copy of the set without such images."
    )


def _from_jpeg(jpeg: bytes, cache: HostCache | None, crop: Crop[int], out: np.ndarray) -> None:
    if cache and crop.offset != NO_SLOT and (pixels := decode_flawless(jpeg, crop.shrink)) is not None:
        cache.fill(crop.slot, crop.offset, pixels)
        resize_into(cut(pixels, crop.window, crop.shrink), crop.flips, out)
    else:
        draw_crop(jpeg, crop.window, crop.shrink, crop.flips, out)
