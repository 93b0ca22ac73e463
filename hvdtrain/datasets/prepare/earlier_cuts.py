"""Remembers the split that each image was cut into, so that it stays there when its source grows.

A small class gets an exact share for validation, which no rule that looks at one picture alone can give. So each cut is
recorded in the cache, where the next `prepare` of that source finds it, whatever its DEST.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hvdtrain.atomic import atomic_file
from hvdtrain.datasets.prepare import stored
from hvdtrain.datasets.prepare.drawing import UNDECIDED, random_key
from hvdtrain.datasets.shards.manifest import load_manifest
from hvdtrain.datasets.shards.names import VALIDATION
from hvdtrain.datasets.sources.source import Sample
from hvdtrain.locations import cache_dir
from hvdtrain.terminal import warn

_VERSION = 1


@dataclass(frozen=True)
class EarlierCuts:
    record: Path  # in the cache
    earlier_set: Path | None  # a prepared set that may have been cut from the same images

    @classmethod
    def of(cls, sources: Sequence[Path], seed: int, fraction: float, earlier_set: Path | None) -> "EarlierCuts":
        key = random_key([str(source.resolve()) for source in sources], seed, float(fraction))
        return cls(cache_dir() / "cuts" / f"v{_VERSION}-{key:016x}.npz", earlier_set)

    def sides(self, samples: Sequence[Sample], digests: np.ndarray) -> np.ndarray:
        """For each image, 1 if it was in validation, 0 if in train, or UNDECIDED.

        An image is known by its bytes, which survive a move, or else by its name, which survives an edit.
        """
        keys, recorded, signature = self._load()
        manifest = load_manifest(self.earlier_set) if self.earlier_set else None
        sides = np.full(len(samples), UNDECIDED, np.int8)
        if len(keys):
            _copy_known(sides, _name_keys(samples), keys, recorded)
            _copy_known(sides, digests, keys, recorded)
        if self.earlier_set and manifest and manifest.signature != signature:
            held = {example.name: split == VALIDATION for split, example in stored.examples_of(self.earlier_set)}
            in_set = np.array([held.get(sample.name, UNDECIDED) for sample in samples], np.int8)
            if (in_set == 1).any():  # or it was no cut of these images
                sides = np.where(in_set == UNDECIDED, sides, in_set)
        return sides

    def save(self, samples: Sequence[Sample], digests: np.ndarray, sides: np.ndarray, signature: str) -> None:
        """Adds a cut to the record, which also keeps the images that have left the source."""
        old_keys, old_sides, _ = self._load()
        is_cut = sides != UNDECIDED
        keys = np.concatenate([digests[is_cut], _name_keys(samples)[is_cut], old_keys])
        keys, firsts = np.unique(keys, return_index=True)
        recorded = np.concatenate([sides[is_cut], sides[is_cut], old_sides])[firsts]
        try:
            self.record.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(self.record) as file:
                np.savez(file, keys=keys, sides=recorded, signature=signature)
        except OSError as error:
            warn(
                f"{self.record.parent}: cannot be written: {error.strerror}, so only DEST records this cut. When the "
                "source has grown, prepare it into the same DEST with --overwrite."
            )

    def _load(self) -> tuple[np.ndarray, np.ndarray, str]:
        try:
            with np.load(self.record) as record:
                return record["keys"], record["sides"], str(record["signature"])
        except (OSError, EOFError, ValueError, zipfile.BadZipFile):
            return np.empty(0, np.uint64), np.empty(0, np.int8), ""


def _name_keys(samples: Sequence[Sample]) -> np.ndarray:
    return np.fromiter((random_key(sample.name) for sample in samples), np.uint64, len(samples))


def _copy_known(sides: np.ndarray, own_keys: np.ndarray, sorted_keys: np.ndarray, recorded: np.ndarray) -> None:
    places = np.searchsorted(sorted_keys, own_keys).clip(max=len(sorted_keys) - 1)
    np.copyto(sides, recorded[places], where=sorted_keys[places] == own_keys)
