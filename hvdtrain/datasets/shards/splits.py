"""Random access to the images of one split, for training and evaluation."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hvdtrain.datasets.class_matching import LabelMap, UnmatchedClasses, match_classes, match_for_scoring
from hvdtrain.datasets.label_sets import Combinations, LabelSets
from hvdtrain.datasets.labels import Classes
from hvdtrain.datasets.paths import require_existing
from hvdtrain.datasets.shards.fetching import open_folder
from hvdtrain.datasets.shards.index import SplitIndex
from hvdtrain.datasets.shards.records import ADDRESS_FIELDS, Fetch, RecordReader
from hvdtrain.errors import InputError
from hvdtrain.stores.path import store_path


class Split:
    """Record i is the same picture in every size folder of a prepared set."""

    def __init__(
        self,
        folder: Path,
        index: SplitIndex,
        classes: Classes,
        combinations: Combinations | None = None,
        fetch: Fetch | None = None,
        white: int | None = None,
    ) -> None:
        self.count = len(index.rows)
        self.class_names = classes.names
        # Of the contents, so that it is the same on every host and copy.
        self.fingerprint = hashlib.sha256(f"{index.digest} {classes.base} {len(classes.names)}".encode()).hexdigest()
        self.shards = tuple(folder / shard.name for shard in index.shards)
        self._stored = index.rows["label"] - np.int32(classes.base)
        self._label_sets = None if combinations is None else LabelSets(combinations, len(classes.names))
        self.is_multi_label = combinations is not None
        # Height and width of the JPEG that `read` returns.
        self.sizes: np.ndarray = np.stack([index.rows["height"], index.rows["width"]], axis=1, dtype=np.int32)
        self._rows = index.rows
        self._shard_ends = np.cumsum([shard.records for shard in index.shards])
        self.fetch = fetch  # None where the shards are read in place
        self.white = white  # of the images that have, or had, more than 8 bits
        self.reader = RecordReader(self.shards, fetch, white)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """One class for each image. In multi-label data that is its rarest, by which balanced sampling goes."""
        return self._label_sets.rarest(self._stored) if self._label_sets else self._stored

    def targets(self, indices: np.ndarray) -> np.ndarray:
        """What the model is to answer: a class for each image, or in multi-label data a row of 0 and 1."""
        return self._label_sets.multi_hot(self._stored[indices]) if self._label_sets else self._stored[indices]

    def class_counts(self) -> np.ndarray:
        if self._label_sets:
            return self._label_sets.counts(self._stored)
        return np.bincount(self._stored, minlength=len(self.class_names))

    def matched_to(self, class_names: Sequence[str], is_multi_label: bool) -> LabelMap:
        """For scoring a model of these classes."""
        if is_multi_label:
            return match_classes(self.class_names, class_names)
        if self.is_multi_label:
            raise UnmatchedClasses("its images have several labels, and the model was trained to give one.")
        return match_for_scoring(self.class_names, class_names, self.labels)

    def require_white(self, white: int | None) -> None:
        """Refuses deep images on another scale than those that a model was trained on."""
        if white and self.white and self.white != white:
            raise InputError(
                f"its images of more than 8 bits have their white at {self.white}, and the model's training images at "
                f"{white}. Prepare it with --white {white}."
            )

    def read(self, indices: np.ndarray) -> list[bytes]:
        """Upright grey or colour JPEGs, whatever the records hold. Safe to call from many threads."""
        return self.reader.read(self.addresses(indices))

    def addresses(self, indices: np.ndarray) -> np.ndarray:
        """What `reader` needs to find these records."""
        rows = self._rows[indices]
        shards = np.searchsorted(self._shard_ends, indices, side="right")
        return np.stack([shards, *(rows[name].astype(np.int64) for name in ADDRESS_FIELDS)], axis=1)

    def source_name(self, index: int) -> str:
        return self.reader.source_name(self.addresses(np.array([index]))[0])

    def locate(self, index: int) -> str:
        return self.reader.locate(self.addresses(np.array([index]))[0])


def open_split(
    data_dir: Path,
    folder: str,
    prefix: str,
    label_base: int | None = None,
    on_progress: Callable[[], None] | None = None,
    stage_dir: Path | None = None,
) -> Split:
    """Opens a prepared set, or Inception or TFDS records in place. Classes are settled for the folder as a whole."""
    require_existing(data_dir)
    shards = open_folder(store_path(folder) or data_dir / folder, stage_dir)
    shards.require_shards(prefix)
    index = shards.index(on_progress)
    classes = shards.classes(index, label_base)
    return Split(shards.local, index.splits[prefix], classes, index.label_sets, shards.fetch, index.white)
