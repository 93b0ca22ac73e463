"""Presents a folder or an archive as one flat list of files.

Nothing is unpacked, and the names in an archive are only used as lookup keys.
"""

import bisect
import functools
import io
import os
import posixpath
import re
import tarfile
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hvdtrain.datasets.files import AbsentFile, DiskFile, File, Slice, ZipMember, decompressed, kept_zip, reading
from hvdtrain.datasets.images import SIGNATURE_BYTES, has_image_signature
from hvdtrain.datasets.paths import require_existing, require_local
from hvdtrain.datasets.sources.column_names import UNNAMED, ColumnNames
from hvdtrain.datasets.sources.naming import LIST_FOLDER, is_unlabelled
from hvdtrain.errors import InputError

ARCHIVE_SUFFIX = r"\.(?:zip|tar|tgz|tar\.(?:gz|bz2|xz))"
LIST_SUFFIX = r"\.(?:txt|csv|tsv)"

_STRAY = re.compile(r"(?:^|/)(?:\.[^/]|(?:__MACOSX|@eaDir|__pycache__|lost\+found|Thumbs\.db)(?:/|$))")
_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
# These formats cannot be decoded here. They count as images so that they are reported and not silently ignored.
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".jp2")
# Data sets often have one such file per image, which is too many files to check for an image signature.
_ANNOTATION_SUFFIXES = (".xml", ".txt", ".json", ".cls", ".mat", ".csv")
_ZIP_NAME_IS_UTF8 = 0x800
_MOST_LINKS_IN_A_ROW = 40

Entry = tuple[str, File | None]  # a path and its file, or None for a folder


@dataclass(frozen=True)
class Tree:
    place: str  # the tree's location, for messages
    files: dict[str, File]  # keyed by relative path with `/`, in the order that is quickest to read
    folders: list[str]
    origin: Path | None = None  # the path that the user gave
    given_list: str | None = None  # the name of `origin` in this tree, if it is a list file
    given_split: str | None = None  # the split, if `origin` was given as --train or --validation
    given_columns: ColumnNames = UNNAMED

    def matching(self, pattern: str) -> dict[str, File]:
        """Returns the files, at any depth, whose last path components match `pattern` in full, ignoring case."""
        search = re.compile(rf"(?:^|/)(?:{pattern})$", re.IGNORECASE).search
        return {name: file for name, file in self.files.items() if search(name)}

    def one(self, pattern: str) -> File | None:
        """Returns the matching file that is nearest to the root, or None."""
        found = self.matching(pattern)
        return found[min(found, key=lambda name: (name.count("/"), name))] if found else None

    def under(self, folder: str) -> "Tree":
        if folder not in self._subtrees:
            start = len(folder) + 1
            self._subtrees[folder] = replace(
                self,
                place=f"{self.place}/{folder}",
                files={name[start:]: file for name, file in self.files.items() if name.startswith(f"{folder}/")},
                folders=[name[start:] for name in self.folders if name.startswith(f"{folder}/")],
            )
        return self._subtrees[folder]

    def top_folders(self) -> list[str]:
        nested = {name.partition("/")[0] for name in self.files if "/" in name}
        return sorted(nested.union(name.partition("/")[0] for name in self.folders))

    def image_folders(self) -> list[str]:
        """Returns the top folders that contain an image at any depth, except those named as unlabelled."""
        return self._image_folders

    def images(self) -> dict[str, File]:
        """Returns the files that are images by content or by extension, so that a broken image is still reported."""
        return {name: file for name, file in self.files.items() if _is_image(name, file)}

    @functools.cached_property
    def _image_folders(self) -> list[str]:
        found = set()
        for name, file in self.files.items():
            folder, slash, _ = name.partition("/")
            if slash and folder not in found and _is_image(name, file):
                found.add(folder)
        return sorted(folder for folder in found if self.given_split or not is_unlabelled(folder))

    @functools.cached_property
    def _subtrees(self) -> dict[str, "Tree"]:
        return {}


def open_tree(path: Path) -> Tree:
    """Lists a folder, an archive or a list file's folder. The path may continue in an archive, as in set.zip/train."""
    require_local(path)
    if archive := next((above for above in path.parents if _is_archive(above) and above.is_file()), None):
        return replace(_inside(archive, normal_name(path.relative_to(archive).as_posix())), origin=path)
    require_existing(path)
    if path.is_dir():
        tree = _tree(str(path), _walk(str(path)))
    elif _is_archive(path):
        tree = archive_tree(DiskFile(str(path)))
    elif _is_list(path.name):
        tree = _around_list(path)
    else:
        tree = Tree(str(path.parent), {path.name: DiskFile(str(path))}, [])
    return replace(tree, origin=path)


def archive_tree(archive: File) -> Tree:
    with reading(archive):
        return _tree(str(archive), _zip_entries(archive) if archive.start(2) == b"PK" else _tar_entries(archive))


def list_images(paths: Iterable[Path]) -> list[Path]:
    """Returns the given files, and the images in the given folders."""
    found = []
    for path in paths:
        require_local(path)
        require_existing(path)
        images = sorted(Path(str(file)) for file in open_tree(path).images().values()) if path.is_dir() else [path]
        if not images:
            raise InputError(f"{path}: holds no images. Check the path.")
        found += images
    return found


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES + _UNSUPPORTED_SUFFIXES)


def normal_name(name: str) -> str:
    """Normalises a path as written by Windows (with backslashes) or by macOS (with decomposed accents)."""
    return _composed(_plain_path(name))


def _composed(name: str) -> str:
    """Returns the name in Unicode NFC, even in an ASCII locale, where UTF-8 names arrive as surrogate escapes."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="surrogateescape"))


def _plain_path(name: str) -> str:
    """Normalises a path. Backslashes count as separators only if the path has no forward slashes."""
    return posixpath.normpath(name if "/" in name else name.replace("\\", "/")).lstrip("/")


def _is_archive(path: Path) -> bool:
    return re.search(f"{ARCHIVE_SUFFIX}$", path.name, re.IGNORECASE) is not None


def _is_list(name: str) -> bool:
    return re.search(f"{LIST_SUFFIX}$", name, re.IGNORECASE) is not None


def _is_image(name: str, file: File) -> bool:
    if has_image_suffix(name):
        return True
    try:
        return not name.endswith(_ANNOTATION_SUFFIXES) and has_image_signature(file.start(SIGNATURE_BYTES))
    except InputError:
        return False


def _around_list(path: Path) -> Tree:
    """Returns the tree that holds a list file and its images. For meta/train.txt, that is the parent of meta/."""
    folder = path.absolute().parent
    root = folder.parent if LIST_FOLDER.fullmatch(folder.name) else path.parent
    tree = _tree(str(root), _walk(str(root)))
    name = normal_name(path.absolute().relative_to(root.absolute()).as_posix())
    return replace(tree, files=tree.files | {name: tree.files.get(name) or DiskFile(str(path))}, given_list=name)


def _inside(archive: Path, inner: str) -> Tree:
    tree = archive_tree(DiskFile(str(archive)))
    if inner not in tree.files:
        if not tree.under(inner).files:
            raise InputError(f"{archive}: holds no {inner}. Check the path.")
        return tree.under(inner)
    if not _is_list(inner):
        return archive_tree(tree.files[inner])
    root = posixpath.dirname(inner)
    root = posixpath.dirname(root) if LIST_FOLDER.fullmatch(posixpath.basename(root)) else root
    return replace(tree.under(root) if root else tree, given_list=inner[len(root) :].lstrip("/"))


def _tree(place: str, entries: Iterable[Entry]) -> Tree:
    tree = Tree(place, {}, [])
    respelt: dict[str, str] = {}
    for given, file in entries:
        spelt = re.sub(r"^(\.\.(/|$))+", "", _plain_path(given))
        name = _composed(spelt)
        if name in ("", ".") or _STRAY.search(name):
            continue
        if file is None:
            tree.folders.append(name)
            continue
        # If two files' names differ only in how an accent is encoded, one of them keeps its original spelling.
        if name in tree.files and respelt.get(name, name) != spelt:
            if name != spelt:
                name = spelt
            else:
                tree.files[respelt.pop(name)] = tree.files[name]
        if name != spelt:
            respelt[name] = spelt
        tree.files[name] = file
    return tree


def _walk(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[Entry]:
    if (real := os.path.realpath(folder)) in above:  # a link to a parent folder would recurse forever
        return
    yield prefix, None
    with reading(folder), os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if _STRAY.search(entry.name):
            continue
        path = entry.path
        if entry.is_symlink() and not os.access(path, os.F_OK):  # a dead link, which is reported when it is read
            yield prefix + entry.name, DiskFile(path)
        elif entry.is_dir():
            yield from _walk(path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name, DiskFile(path)


def _zip_entries(archive: File) -> Iterator[Entry]:
    for member in kept_zip(archive).infolist():
        name = member.filename
        if not member.flag_bits & _ZIP_NAME_IS_UTF8:  # macOS and Linux write UTF-8 without saying so
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        is_folder = name.endswith(("/", "\\"))
        yield name, None if is_folder else ZipMember(archive, member.filename, member.header_offset)


def _tar_entries(archive: File) -> Iterator[Entry]:
    contents = decompressed(archive)
    files: dict[str, File] = {}
    links = {}
    with contents.open() as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            name = _plain_path(f"{member.name}/" if member.isdir() else member.name)
            if member.isdir():
                yield f"{name}/", None
            elif member.isreg():
                files[name] = Slice(contents, name, member.offset_data, member.size)
            elif member.islnk() or member.issym():
                folder = posixpath.dirname(name) if member.issym() else ""
                links[name] = _plain_path(posixpath.join(folder, member.linkname))
        # tarfile treats a truncated or damaged header as the end of the archive, so check for the real end marker.
        stream.seek(tar.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError(f"the archive is cut short or damaged at offset {tar.offset}")
        stream.seek(0, io.SEEK_END)  # makes a decompressor verify its checksum
    yield from files.items()
    yield from _linked_entries(archive, files, links)


def _linked_entries(archive: File, files: dict[str, File], links: dict[str, str]) -> Iterator[Entry]:
    targets = {}
    for name, target in links.items():
        for _ in range(_MOST_LINKS_IN_A_ROW):
            target = links.get(target, target)
        targets[name] = target
    files = files | {name: files[target] for name, target in targets.items() if target in files}
    ordered = sorted(files)
    for name, target in targets.items():
        # `0` is the character after `/`.
        start, end = (bisect.bisect_left(ordered, target + mark) for mark in "/0")
        if name in files:
            yield name, files[name]
        elif target == "." or name.startswith(f"{target}/"):  # a link to one of its own parent folders
            continue
        elif start < end:
            yield from ((name + inner[len(target) :], files[inner]) for inner in ordered[start:end])
        else:
            yield name, AbsentFile(f"{archive}:{name}", "links to a file outside the archive")
