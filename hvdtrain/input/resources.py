"""What a rank's input may use. None of it changes a pixel, except that a device rounds augmentations in its own way."""

from dataclasses import dataclass, field

from hvdtrain.input.caches.device import DeviceCache
from hvdtrain.input.caches.host import HostCache
from hvdtrain.input.caches.slots import Slots


@dataclass
class Resources:
    """The dictionaries are by phase. `host_caches` loses a phase once it is over."""

    workers: int = 1
    in_processes: bool = False
    device: str = "/CPU:0"
    host_slots: dict[int, Slots] = field(default_factory=dict)
    host_caches: dict[int, HostCache] = field(default_factory=dict)
    device_caches: dict[int, DeviceCache] = field(default_factory=dict)
    device_augments: bool = False
    evaluation_bytes: float = 0
