"""Reads back which images a prepared set holds."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hvdtrain.datasets.shards.examples import Example
from hvdtrain.datasets.shards.fetching import open_folder
from hvdtrain.datasets.shards.index import read_examples
from hvdtrain.datasets.shards.manifest import load_manifest
from hvdtrain.errors import InputError


def examples_of(dest: Path) -> Iterator[tuple[str, Example]]:
    """Yields the split and the example of each record of the smallest size. Skips unreadable parts of the set."""
    if not (manifest := load_manifest(dest)):
        return
    with suppress(InputError):
        folder = open_folder(dest / str(manifest.sizes[0]))
        for split, shards in folder.shards.items():
            for shard in shards:
                with suppress(InputError):
                    yield from ((split, example) for *_, example in read_examples(folder.file(shard)))
