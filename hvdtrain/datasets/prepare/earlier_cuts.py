"""Remembers which split each image was assigned to, so that the image stays there when its source grows.

A small class gets an exact share of validation images, and no rule that looks at one picture at a time can achieve
that. Each cut (the division into train and validation) is therefore recorded in the cache, where the next `prepare` of
the same source finds it, whatever its DEST.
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
    record: Path  # the file in the cache that records the earlier cuts
    earlier_set: Path | None  # a prepared set that may have been cut from the same images

    @classmethod
    def of(cls, sources: Sequence[Path], seed: int, fraction: float, earlier_set: Path | None) -> "EarlierCuts":
        key = random_key([str(source.resolve()) for source in sources], seed, float(fraction))
        return cls(cache_dir() / "cuts" / f"v{_VERSION}-{key:016x}.npz", earlier_set)

    def sides(self, samples: Sequence[Sample], digests: np.ndarray) -> np.ndarray:
        """Returns each image's earlier side: 1 if it was in validation, 0 if it was in train, or else UNDECIDED.

        An image is identified by the digest of its bytes, which survives a move, or else by its name, which survives an
        edit.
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
            if (in_set == 1).any():  # otherwise the earlier set's validation split was not cut from these images
                sides = np.where(in_set == UNDECIDED, sides, in_set)
        return sides

    def save(self, samples: Sequence[Sample], digests: np.ndarray, sides: np.ndarray, signature: str) -> None:
        """Adds a cut to the record. The record keeps its entries for images that are no longer in the source."""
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
