"""Downloads whole splits in advance, so that their readers do not have to wait for one shard after another."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from hvdtrain.datasets.paths import require_free_space
from hvdtrain.datasets.shards.fetching import Fetcher
from hvdtrain.datasets.shards.splits import Split
from hvdtrain.errors import HvdtrainError
from hvdtrain.stores.client import Unreachable
from hvdtrain.stores.transfers import in_parallel
from hvdtrain.terminal import Progress


def require_room(splits: Iterable[object]) -> None:
    if missing := _missing(splits):
        needed = sum(fetcher.bytes_missing(shard) for shard, fetcher in missing.items())
        require_free_space(next(iter(missing.values())).local, needed, "a copy of the shards")


def download(splits: Iterable[object], while_waiting: Callable[[], None]) -> None:
    if not (missing := _missing(splits)):
        return
    with Progress("Fetching shards", len(missing)) as progress:

        def fetch(shard: Path) -> None:
            missing[shard](shard)
            progress.advance()

        in_parallel(fetch, [*missing], while_waiting)


def download_in_background(splits: Iterable[object], on_arrival: Callable[[], None]) -> None:
    """Downloads the splits' missing shards in the background, in the order given, retrying through any outage."""
    missing = _missing(splits)

    def fetch(shard: Path) -> None:
        while not shard.exists():
            with suppress(Unreachable):
                missing[shard](shard)
        on_arrival()

    def fetch_all() -> None:
        with suppress(HvdtrainError):  # the shard's reader will get the same error and report it
            in_parallel(fetch, [*missing])

    if missing:
        threading.Thread(target=fetch_all, name="download", daemon=True).start()


def _missing(sources: Iterable[object]) -> dict[Path, Fetcher]:
    """Returns the shards that are not yet downloaded, with their fetchers. Local and synthetic data have none."""
    return {
        shard: split.fetch
        for split in sources
        if isinstance(split, Split) and isinstance(split.fetch, Fetcher)
        for shard in split.shards
        if not shard.exists()
    }
