"""The index of a folder of shards. It stores the position of every record, which allows random access."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.atomic import atomic_file, write_atomically
from hvdtrain.datasets.files import File, reading
from hvdtrain.datasets.images import WHITE, UnreadableImage, decode, read_header
from hvdtrain.datasets.label_sets import Combinations
from hvdtrain.datasets.labels import MAX_CLASSES
from hvdtrain.datasets.shards import tfrecord
from hvdtrain.datasets.shards.examples import Example, parse_example
from hvdtrain.errors import InputError

INDEX_VERSION = 1
_MULTI_LABEL_VERSION = 2  # adds label_sets; other data keeps version 1, which every release reads
_DEEP_VERSION = 3  # adds the white level, with or without label_sets
INDEX_NAME = "index.json"

ROW = np.dtype(
    [
        ("offset", "<u8"),
        ("length", "<u4"),  # the length of the payload
        ("checksum", "<u4"),
        ("image_start", "<u4"),  # the image's offset in the payload
        ("image_length", "<u4"),
        ("label", "<i4"),  # the label as the record stores it
        ("height", "<u2"),
        ("width", "<u2"),
        ("plain", "?"),  # if false, the image is transcoded to a plain JPEG when it is read
    ]
)

OnProgress = Callable[[], None]


@dataclass(frozen=True)
class Shard:
    name: str
    size: int
    records: int


@dataclass(frozen=True)
class ShardScan:
    shard: Shard
    rows: np.ndarray
    synsets: dict[int, str]
    is_multi_label: bool = False
    white: int = 0  # the highest white level that any image of more than 8 bits needs


@dataclass(frozen=True)
class SplitIndex:
    shards: list[Shard]
    synsets: dict[int, str]  # every stored label, with its synset or ""
    digest: str
    rows: np.ndarray


@dataclass(frozen=True)
class Index:
    splits: dict[str, SplitIndex]
    class_names: list[str] | None  # known for certain only if `prepare` wrote the shards, whose labels then start at 1
    label_sets: Combinations | None = None
    white: int | None = None  # the white level shared by all images that have, or had, more than 8 bits


def read_examples(file: File) -> Iterator[tuple[int, bytes, int, Example]]:
    """Yields the offset, payload, checksum and parsed example of each record of a shard."""
    with reading(file), file.open() as stream:
        for offset, payload, checksum in tfrecord.read_records(stream, file):
            try:
                example = parse_example(payload)
                if not 0 <= example.label <= MAX_CLASSES:
                    raise ValueError(f"the label {example.label} is outside 0 to {MAX_CLASSES:,}")
            except ValueError as error:
                raise InputError(f"{tfrecord.place(file, offset)}: {error}. Write the shard again.") from error
            yield offset, payload, checksum, example


def scan_shard(name: str, file: File, on_progress: OnProgress | None = None) -> ShardScan:
    rows = []
    is_multi_label = False
    white = 0
    synsets: dict[int, str] = {}
    for offset, payload, checksum, example in read_examples(file):
        try:
            header = read_header(example.image)
            if header.deep:
                white = max(white, decode(example.image).info.get(WHITE, 0))
        except UnreadableImage as error:
            raise unreadable_record(file, offset, error) from error
        note_synset(synsets, example.label, example.synset, tfrecord.place(file, offset))
        is_multi_label |= example.labels is not None
        image = image_start(payload, example.image), len(example.image)
        rows.append((offset, len(payload), checksum, *image, example.label, header.height, header.width, header.plain))
        if on_progress and len(rows) % 256 == 1:
            on_progress()
    return ShardScan(Shard(name, file.size, len(rows)), np.array(rows, ROW), synsets, is_multi_label, white)


def image_start(payload: bytes, image: bytes) -> int:
    start = payload.find(image[:32])  # searching for the whole image takes far longer
    return start if payload.startswith(image, start) else payload.index(image)


def unreadable_record(shard: object, offset: int, error: UnreadableImage) -> InputError:
    return InputError(
        f"{tfrecord.place(shard, offset)}: the record's image {error}. "
        "Run `hvdtrain prepare` on these shards, which leaves out such images."
    )


def replaced_record(shard: object, offset: int) -> InputError:
    return tfrecord.damage(shard, offset, "the record is not the one that was indexed")


def lost_class_names(place: object) -> InputError:
    return InputError(
        f"{place}: holds multi-label records, whose classes only the {INDEX_NAME} beside them names. "
        "Copy that again with the index-*.bin files, or prepare the source again."
    )


def check_count(shard: File, found: int, expected: int | None) -> None:
    if expected is not None and found != expected:
        cause = "a record is missing" if found < expected else "a record was added"
        raise tfrecord.damage(shard, shard.size, f"{cause} (the shard ends here with {found:,} of {expected:,})")


def note_synset(synsets: dict[int, str], label: int, synset: str, place: str) -> None:
    known = synsets[label] = synsets.get(label) or synset
    if synset and synset != known:
        raise InputError(
            f"{place}: the label {label} is {synset} here, but {known} before. "
            "Write all shards again with one label map."
        )


def join_scans(scans: Sequence[ShardScan]) -> SplitIndex:
    synsets: dict[int, str] = {}
    for scan in scans:
        for label, synset in scan.synsets.items():
            note_synset(synsets, label, synset, scan.shard.name)
    rows = np.concatenate([scan.rows for scan in scans])
    return SplitIndex([scan.shard for scan in scans], dict(sorted(synsets.items())), digest_of(rows), rows)


def digest_of(rows: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(rows).view(np.uint8).data).hexdigest()


def index_files(splits: Iterable[str]) -> list[str]:
    """Returns the names of the index's files. index.json is last, so that the other files exist whenever it does."""
    return [*map(_rows_name, splits), INDEX_NAME]


def save_index(folder: Path, index: Index) -> None:
    splits = {}
    for name, split in index.splits.items():
        with atomic_file(folder / _rows_name(name)) as file:
            file.write(split.rows.view(np.uint8).data)
        splits[name] = {"digest": split.digest, "shards": list(map(asdict, split.shards)), "synsets": split.synsets}
    document: dict[str, Any] = {"version": INDEX_VERSION, "class_names": index.class_names, "splits": splits}
    if index.label_sets is not None:
        document |= {"version": _MULTI_LABEL_VERSION, "label_sets": index.label_sets}
    if index.white:
        document |= {"version": _DEEP_VERSION, "white": index.white}
    write_atomically(folder / INDEX_NAME, json.dumps(document))


def stated_class_names(file: File) -> list[str] | None:
    """Returns the class names in an index.json, or None if another tool wrote the file."""
    try:
        return json.loads(file.read())["class_names"]
    except (ValueError, KeyError, TypeError):
        return None


def load_index(folder: Path) -> Index:
    try:
        document = json.loads((folder / INDEX_NAME).read_bytes())
        if document["version"] not in (INDEX_VERSION, _MULTI_LABEL_VERSION, _DEEP_VERSION):
            raise InputError(
                f"{folder / INDEX_NAME}: has version {document['version']}, and this hvdtrain reads up to "
                f"{_DEEP_VERSION}. Upgrade hvdtrain."
            )
        splits = {name: _load_split(folder / _rows_name(name), split) for name, split in document["splits"].items()}
        has_sets = document["version"] == _MULTI_LABEL_VERSION or "label_sets" in document
        label_sets = document["label_sets"] if has_sets else None
        return Index(splits, document["class_names"], label_sets, document.get("white"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / INDEX_NAME}: the index cannot be used ({error}). Copy it again with the index-*.bin files "
            "beside it, or delete it to have the shards indexed anew."
        ) from error


def _load_split(path: Path, described: dict[str, Any]) -> SplitIndex:
    rows = np.asarray(np.memmap(path, ROW, "r"))
    if digest_of(rows) != described["digest"]:
        raise ValueError(f"{path.name} is damaged")
    synsets = {int(label): synset for label, synset in described["synsets"].items()}
    return SplitIndex([Shard(**shard) for shard in described["shards"]], synsets, described["digest"], rows)


def _rows_name(split: str) -> str:
    return f"index-{split}.bin"
