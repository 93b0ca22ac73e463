"""Reads the metadata that TensorFlow Datasets keeps beside its records."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from hvdtrain.datasets.files import File
from hvdtrain.datasets.labels import MAX_CLASSES, Classes, numbered_classes
from hvdtrain.errors import InputError

_INFO, _FEATURES, _LABELS = METADATA_FILES = ("dataset_info.json", "features.json", "label.labels.txt")


def stated_classes(files: Mapping[str, File]) -> Classes:
    names = [line.strip() for line in files[_LABELS].text().splitlines() if line.strip()] if _LABELS in files else []
    if not names and _FEATURES in files:
        label = _json(files[_FEATURES]).get("featuresDict", {}).get("features", {}).get("label", {})
        names = list(numbered_classes(min(int(label.get("classLabel", {}).get("numClasses", 0)), MAX_CLASSES)))
    return Classes(tuple(names), 0, "TFDS numbers classes from 0")


def stated_counts(files: Mapping[str, File], shard_names: Iterable[str]) -> dict[str, int]:
    """Returns the number of records that each shard should hold, for the shards that the metadata lists."""
    splits = _json(files[_INFO]).get("splits", []) if _INFO in files else []
    by_ending = {
        f"{split.get('name')}.tfrecord-{number:05}-of-{len(split['shardLengths']):05}": int(count)
        for split in splits
        for number, count in enumerate(split.get("shardLengths", []))
    }
    endings = {name: "-".join(name.split("-")[-4:]) for name in shard_names}
    return {name: by_ending[ending] for name, ending in endings.items() if ending in by_ending}


def _json(file: File) -> dict[str, Any]:
    try:
        return dict(json.loads(file.text()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file}: is not the JSON that TFDS writes ({error}). Copy it again.") from error
