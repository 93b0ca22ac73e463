"""Reads back which images a prepared set holds."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hvdtrain.datasets.shards.examples import Example
from hvdtrain.datasets.shards.fetching import open_folder
from hvdtrain.datasets.shards.index import read_examples
from hvdtrain.datasets.shards.manifest import load_manifest
from hvdtrain.errors import InputError
from hvdtrain.strategy.table import UNLABELLED


def examples_of(dest: Path) -> Iterator[tuple[str, Example]]:
    """Yields the split and the example of each labelled record of the smallest size. Skips unreadable parts."""
    if not (manifest := load_manifest(dest)):
        return
    with suppress(InputError):
        folder = open_folder(dest / str(manifest.sizes[0]))
        for split, shards in folder.shards.items():
            for shard in shards if split != UNLABELLED else ():
                with suppress(InputError):
                    yield from ((split, example) for *_, example in read_examples(folder.file(shard)))
