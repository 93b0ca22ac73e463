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
from hvdtrain.strategy.table import UNLABELLED


class Split:
    """One split of a folder of shards. Record i is the same picture in every size folder of a prepared set."""

    def __init__(
        self,
        folder: Path,
        index: SplitIndex,
        classes: Classes,
        combinations: Combinations | None = None,
        fetch: Fetch | None = None,
        white: int | None = None,
        is_labelled: bool = True,
    ) -> None:
        self.is_labelled = is_labelled  # if not, every label is -1
        self.count = len(index.rows)
        self.class_names = classes.names
        # The fingerprint depends only on the contents, so it is the same on every host and for every copy.
        self.fingerprint = hashlib.sha256(f"{index.digest} {classes.base} {len(classes.names)}".encode()).hexdigest()
        self.shards = tuple(folder / shard.name for shard in index.shards)
        self._stored = index.rows["label"] - np.int32(classes.base)
        self._label_sets = None if combinations is None else LabelSets(combinations, len(classes.names))
        self.is_multi_label = combinations is not None
        # The height and width of each JPEG that `read` returns.
        self.sizes: np.ndarray = np.stack([index.rows["height"], index.rows["width"]], axis=1, dtype=np.int32)
        self._rows = index.rows
        self._shard_ends = np.cumsum([shard.records for shard in index.shards])
        self.fetch = fetch  # None if the shards are read in place
        self.white = white  # the white level of the images that have, or had, more than 8 bits
        self.reader = RecordReader(self.shards, fetch, white)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Returns one class per image. In multi-label data it is the image's rarest class, for balanced sampling."""
        return self._label_sets.rarest(self._stored) if self._label_sets else self._stored

    def targets(self, indices: np.ndarray) -> np.ndarray:
        """Returns the model's targets: a class for each image, or a multi-hot row in multi-label data."""
        stored = self._stored[indices]
        return self._label_sets.multi_hot(stored) * self.is_labelled if self._label_sets else stored

    def class_counts(self) -> np.ndarray:
        if self._label_sets:
            return self._label_sets.counts(self._stored)
        return np.bincount(self._stored, minlength=len(self.class_names))

    def matched_to(self, class_names: Sequence[str], is_multi_label: bool) -> LabelMap:
        """Returns the mapping from this split's classes to the outputs of a model with `class_names`, for scoring."""
        if not self.is_labelled:
            raise UnmatchedClasses("its images have no labels.")
        if is_multi_label:
            return match_classes(self.class_names, class_names)
        if self.is_multi_label:
            raise UnmatchedClasses("its images have several labels, and the model was trained to give one.")
        return match_for_scoring(self.class_names, class_names, self.labels)

    def require_white(self, white: int | None) -> None:
        """Raises InputError if this split's white level differs from `white`, that of a model's training images.

        Only images of more than 8 bits have a white level.
        """
        if white and self.white and self.white != white:
            raise InputError(
                f"its images of more than 8 bits have their white at {self.white}, and the model's training images at "
                f"{white}. Prepare it with --white {white}."
            )

    def read(self, indices: np.ndarray) -> list[bytes]:
        """Returns the images as upright grey or colour JPEGs, whatever format the records hold. It is thread-safe."""
        return self.reader.read(self.addresses(indices))

    def addresses(self, indices: np.ndarray) -> np.ndarray:
        """Returns the addresses that `reader` needs to find these records."""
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
    """Opens a split of a prepared set, or of Inception or TFDS records in place.

    The classes are determined from all splits of the folder together.
    """
    require_existing(data_dir)
    shards = open_folder(store_path(folder) or data_dir / folder, stage_dir)
    shards.require_shards(prefix)
    index = shards.index(on_progress)
    classes = shards.classes(index, label_base)
    is_labelled = prefix != UNLABELLED
    return Split(shards.local, index.splits[prefix], classes, index.label_sets, shards.fetch, index.white, is_labelled)
