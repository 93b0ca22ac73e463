"""A cache that keeps a small data set, decoded, on the device, and crops and resizes the images there.

It reproduces OpenCV's fixed-point arithmetic, so that it gives exactly the pixels that the host would."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from hvdtrain.compiling import compiled
from hvdtrain.datasets.shards.splits import Split
from hvdtrain.input.augmentation.crops import LEFT_RIGHT, UPSIDE_DOWN, Crop
from hvdtrain.input.caches.slots import NO_SLOT, Slots
from hvdtrain.input.decoding import decode_flawless, draw_crop, shrinks_for

_WEIGHT_OF_ONE = 2048
_IMAGES_A_TASK = 512
_IMAGES_CHECKED = 16


class DeviceCache:
    def __init__(self, pixels: np.ndarray, slots: Slots, longest_side: int) -> None:
        self.slots = slots
        self._longest_side = longest_side
        self._pixels = tf.identity(pixels.reshape(-1, 3))
        self._taps: dict[tuple[int, int], tuple[tf.Tensor, tf.Tensor]] = {}
        self._crop = compiled(_crop_and_resize, "crop")

    @classmethod
    def load(cls, split: Split, slots: Slots, threads: int, on_progress: Callable[[], None]) -> "DeviceCache | None":
        """Decodes the split into a new cache. Returns None if any JPEG has a flaw, which only the host can handle."""
        pixels = np.zeros(slots.bytes, np.uint8)
        tasks = np.split(np.arange(split.count), range(_IMAGES_A_TASK, split.count, _IMAGES_A_TASK))
        with ThreadPoolExecutor(threads, "decode") as pool:
            for is_flawless in pool.map(functools.partial(_decode_into, pixels, split, slots), tasks):
                on_progress()
                if not is_flawless:
                    return None
        return cls(pixels, slots, int(split.sizes.max()))

    def crop(self, crops: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
        """Returns the crops as uint8 images of `size`. `crops` has the columns of `Crop`."""
        if size not in self._taps:
            rows, columns = (tf.identity(_taps(self._longest_side, side, axis)) for axis, side in enumerate(size))
            self._taps[size] = rows, columns
        return self._crop(self._pixels, crops, *self._taps[size])

    def warm_up(self, count: int, size: tuple[int, int]) -> None:
        """Compiles the program for a batch of `count` crops."""
        self.crop(tf.ones((count, len(Crop._fields)), tf.int64), size)

    def agrees_with_host(self, split: Split, size: tuple[int, int]) -> bool:
        """Whether some trial crops match the host's exactly. Another build of OpenCV may round differently."""
        indices = np.arange(_IMAGES_CHECKED) % split.count
        sizes = split.sizes[indices]
        flips = np.arange(_IMAGES_CHECKED) % 4
        extents = (sizes * np.linspace(0.2, 1, _IMAGES_CHECKED)[:, None]).astype(int).clip(1)
        windows = np.hstack([sizes - extents, extents])
        shrinks = shrinks_for(extents, size)
        expected = np.empty((_IMAGES_CHECKED, *size, 3), np.uint8)
        for row, jpeg in enumerate(split.read(indices)):
            draw_crop(jpeg, windows[row].tolist(), int(shrinks[row]), int(flips[row]), expected[row])
        crops = np.column_stack(Crop(*self.slots.of(indices, shrinks), shrinks, flips, sizes[:, 1], *windows.T))
        return np.array_equal(self.crop(tf.constant(crops), size), expected)


def _decode_into(pixels: np.ndarray, split: Split, slots: Slots, indices: np.ndarray) -> bool:
    """Decodes the images at `indices` into their slots in `pixels`. Returns False if one of them has a flaw."""
    for jpeg, offsets in zip(split.read(indices), slots.offsets[indices].tolist(), strict=True):
        for shrink, offset in zip(slots.shrinks.tolist(), offsets, strict=True):
            if offset == NO_SLOT:
                continue
            if (image := decode_flawless(jpeg, shrink)) is None:
                return False
            pixels[offset : offset + image.size] = image.ravel()
    return True


def _taps(longest_side: int, side: int, axis: int) -> np.ndarray:
    """Returns the table for bilinear resizing along one axis.

    For each window length and each output pixel, it holds the positions of the two input pixels and their weights."""
    lengths = np.arange(longest_side + 1).clip(1)[:, None]
    centres = ((np.arange(side) + 0.5) * (1 / (side / lengths)) - 0.5).astype(np.float32)
    first = np.floor(centres)
    second_share = centres - first
    if axis == 1:  # at an edge OpenCV reads one column, but two copies of a row, which rounds differently
        second_share[(first < 0) | (first >= lengths - 1)] = 0
    places = [(first + step).clip(0, lengths - 1) for step in (0, 1)]
    weights = [np.rint(share * _WEIGHT_OF_ONE) for share in (1 - second_share, second_share)]
    return np.stack([*places, *weights], axis=2).astype(np.int64)  # TensorFlow keeps int32 on the host


def _crop_and_resize(pixels: tf.Tensor, crops: tf.Tensor, row_taps: tf.Tensor, column_taps: tf.Tensor) -> tf.Tensor:
    crop = Crop(*tf.unstack(crops, axis=1))
    top, left, height, width = (side // crop.shrink for side in crop.window)
    stride = (crop.image_width + crop.shrink - 1) // crop.shrink
    corner = crop.offset // 3 + top * stride + left
    rows = tf.gather(row_taps, height)[:, :, None]
    columns = tf.gather(column_taps, width)[:, None]
    flips = crop.flips[:, None, None, None]
    rows = tf.where(flips & UPSIDE_DOWN > 0, tf.reverse(rows, [1]), rows)
    columns = tf.where(flips & LEFT_RIGHT > 0, tf.reverse(columns, [2]), columns)

    def weight(taps: tf.Tensor, which: int) -> tf.Tensor:
        return tf.cast(taps[..., 2 + which, None], tf.int32)

    def share_of_row(which: int) -> tf.Tensor:
        start = corner[:, None, None] + rows[..., which] * stride[:, None, None]
        first, second = (tf.cast(tf.gather(pixels, start + columns[..., it]), tf.int32) for it in (0, 1))
        return (first * weight(columns, 0) + second * weight(columns, 1)) // 2**4 * weight(rows, which) // 2**16

    return tf.cast((share_of_row(0) + share_of_row(1) + 2) // 4, tf.uint8)
