"""Lets `eval` score labelled photos that have not been prepared."""

import os
from pathlib import Path

from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.images import MAX_SIDE
from hvdtrain.datasets.inspection import find_shard_folders
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.shards.names import TRAIN, VALIDATION
from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.datasets.sources.trees import open_tree
from hvdtrain.errors import InputError
from hvdtrain.serving.options import ScoringOptions
from hvdtrain.stores.path import StorePath


def holds_photos(data_dir: Path, size_folder: str) -> bool:
    if isinstance(data_dir, StorePath) or not os.access(data_dir, os.R_OK):
        return False
    is_prepared = find_shard_folders(data_dir) or find_shard_folders(data_dir / size_folder)
    return not is_prepared and bool(open_tree(data_dir).images())


def pack_photos(options: ScoringOptions, white: int | None, cluster: Cluster, scratch: Path) -> tuple[Path, str, str]:
    """Writes the photos as shards, at their own size, once on each host. All ranks must call it.

    Returns the data folder, the size folder and the split. That is --prefix, or else the source's validation split,
    or all of a source that has no splits."""
    assert options.data_dir
    splits = open_source(options.data_dir, label_base=options.label_base).splits
    prefix = options.prefix or (VALIDATION if VALIDATION in splits else TRAIN)
    if prefix not in splits:
        raise InputError(f"{options.data_dir}: has no {prefix!r} split, only {', '.join(splits)}.")
    prefix = prefix if len(splits) > 1 else VALIDATION  # or `prepare` would miss a validation split
    with cluster.pulse.doing("reading the photos", slow=True):
        if cluster.local_rank == 0:
            given = {prefix: options.data_dir}
            prepare(given, scratch / "data", [MAX_SIDE], label_base=options.label_base, white=white)
        hosts = cluster.allgather((cluster.host, scratch))
    return next(folder for host, folder in hosts if host == cluster.host) / "data", str(MAX_SIDE), prefix
