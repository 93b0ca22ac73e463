"""Finds pictures that a source holds more than once, byte for byte."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hvdtrain.datasets.files import File
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.source import Sample
from hvdtrain.errors import InputError
from hvdtrain.terminal import Progress


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def read_digests(samples: Sequence[Sample]) -> dict[File, int]:
    """Returns a digest of each readable file. Unreadable files are reported later, when they are decoded."""
    digests = {}
    with Progress("Reading the images", len(samples)) as progress:
        for sample in sorted(samples, key=lambda sample: sample.file.position):
            with suppress(InputError):
                digests[sample.file] = digest_of(sample.file.read())
            progress.advance()
    return digests


def copies_across_splits(splits: Mapping[str, Sequence[Sample]], digests: Mapping[File, int]) -> list[str]:
    """Returns a list with one warning if any validation images are also in train, or else an empty list."""
    trained = {digests[sample.file]: sample for sample in splits.get(TRAIN, ()) if sample.file in digests}
    copies = [sample for sample in splits.get(VALIDATION, ()) if digests.get(sample.file) in trained]
    if not copies:
        return []
    return [
        f"{len(copies):,} of {len(splits[VALIDATION]):,} validation images are also in train, byte for byte, so "
        f"`prepare` will leave the training copies out: {copies[0].name} is {trained[digests[copies[0].file]].name}."
    ]
