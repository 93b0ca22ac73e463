"""Finds the parts of a source that the layout's reader did not use.

This module looks only at the reader's result, so it works for every layout and no reader can skip files unnoticed.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from hvdtrain.datasets.files import File
from hvdtrain.datasets.left_out import LeftOut
from hvdtrain.datasets.shards.names import is_shard
from hvdtrain.datasets.sources.naming import LIST_FOLDER, is_held_out, split_in, split_kind, split_named
from hvdtrain.datasets.sources.source import Source
from hvdtrain.datasets.sources.trees import ARCHIVE_SUFFIX, LIST_SUFFIX, Tree, has_image_suffix
from hvdtrain.errors import InputError

HELD_OUT = "a test or prediction split, which is used only if it has labels and there is no validation split"
PACKED = "may hold images, and was not opened"
_UNUSED = {
    "class-folders": "not in a class folder of a split that is read",
    "list-files": "not named in a list that is read",
    "multi-label": "not named in a list that is read",
}
_PACKED_NAME = re.compile(
    rf"(?:{ARCHIVE_SUFFIX}|\.(?:7z|rar|parquet|arrow|tfrec(?:ords?)?|rec|npz|h5|hdf5|mdb|bin)|-ubyte(?:\.gz)?)$", re.I
)
_LABELS_NAME = re.compile(r"\.(?:txt|csv|tsv|jsonl?|mat|xml|xlsx?|ods|ya?ml|pkl|npy|lst|list)(?:\.gz)?$", re.I)
_PROSE_NAME = re.compile(r"(?:^|/)(?:readme|licen[cs]e|copying|citation|changelog)[^/]*$", re.I)
_MOST_NAMED_IN_A_FOLDER = 10


def unused_parts(tree: Tree, source: Source) -> list[LeftOut]:
    """Returns the unused parts of the tree, with paths relative to its root. Those with the most images come first."""
    listed = {sample.file for samples in source.splits.values() for sample in samples}
    used = _with_containers([*source.consulted, *listed])
    unused = {name: file for name, file in tree.files.items() if file not in used}
    if not unused:
        return []
    busy = {""}
    for folder in {posixpath.dirname(name) for name in tree.files if name not in unused}:
        busy.update(_folders_down_to(folder))
    if tree.given_list:  # the list may be in a working folder, among unrelated files
        homes = {posixpath.dirname(name).partition("/")[0] for name, file in tree.files.items() if file in listed}
        unused = {name: file for name, file in unused.items() if _belongs_to_list(name, homes)}
    images = Tree(tree.place, unused, []).images()
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, file in unused.items():
        folder = posixpath.dirname(name)
        idle = next((above for above in _folders_down_to(folder) if above not in busy), None)
        if name in images:
            groups[idle or folder, _why_image(idle or "", source)].append(name)
        elif why := _why_other(name, file):
            groups[idle or folder, why].append(name)
    counts: Counter[tuple[str, str]] = Counter()
    for (folder, why), names in groups.items():
        whole = len(names) > _MOST_NAMED_IN_A_FOLDER or (folder not in busy and names[0] in images)
        for name in names:
            counts[f"{folder or '.'}/" if whole else name, why] += name in images
    return [LeftOut(path, count, why) for (path, why), count in counts.most_common()]


def missing_split(part: LeftOut, source: Source) -> str | None:
    """Returns the split that an unopened archive's name mentions, if the source lacks that split."""
    split = split_kind(split_in(posixpath.basename(part.path.rstrip("/"))))
    return split if part.why == PACKED and not is_held_out(part.path) and split not in source.splits else None


def _belongs_to_list(name: str, homes: set[str]) -> bool:
    """Returns whether an unused file appears to belong to the same data set as the list that the user gave.

    It does if it is an image in one of `homes`, the top folders of the listed images, or if it is another split's list
    or image.
    """
    folder, base = posixpath.split(name)
    top = folder.partition("/")[0]
    if has_image_suffix(base):
        return top in homes or split_named(top) is not None
    return bool(re.search(f"{LIST_SUFFIX}$", base) and split_in(base) and (not folder or LIST_FOLDER.fullmatch(folder)))


def _with_containers(files: Iterable[File]) -> set[File]:
    found = level = set(files)
    while level := {container for file in level if (container := file.container)}:
        found |= level
    return found


def _folders_down_to(folder: str) -> Iterator[str]:
    yield from (folder[: slash.start()] for slash in re.finditer("/", folder))
    yield folder


def _why_image(idle_folder: str, source: Source) -> str:
    if is_held_out(posixpath.basename(idle_folder)):
        return HELD_OUT
    return _UNUSED.get(source.layout, f"not part of the {source.layout} layout")


def _why_other(name: str, file: File) -> str | None:
    if _PROSE_NAME.search(name):
        return None
    if _PACKED_NAME.search(name) or is_shard(posixpath.basename(name)):
        return PACKED
    if _LABELS_NAME.search(name):
        return "may hold labels or splits, and is not used"
    try:
        file.start(0)
    except InputError:
        return "a dead link, or not readable; if it is a class folder, that class is missing"
    return None
