"""The workers, caches and device that a rank's input pipeline may use.

None of them changes a pixel, except that a device rounds augmentations slightly differently from the host."""

from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from hvdtrain.input.caches.device import DeviceCache
from hvdtrain.input.caches.host import HostCache
from hvdtrain.input.caches.slots import Slots


@dataclass
class Resources:
    """What a rank's input pipeline may use.

    The dictionaries are keyed by phase index. A phase is removed from `host_caches` once it is over."""

    workers: int = 1
    in_processes: bool = False
    device: str = "/CPU:0"
    host_slots: dict[int, Slots] = field(default_factory=dict)
    host_caches: dict[int, HostCache] = field(default_factory=dict)
    device_caches: dict[int, DeviceCache] = field(default_factory=dict)
    features: dict[int, tf.Tensor] = field(default_factory=dict)  # a frozen backbone's, in place of the images
    targets: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # a teacher's, by phase and crop
    device_augments: bool = False
    evaluation_bytes: float = 0
