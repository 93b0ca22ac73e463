"""Keeps a copy of the run folder where SageMaker's uploader finds it.

The run itself stays out of that folder. The uploader is not known to follow the rename by which a checkpoint
becomes whole, and it puts passing files of its own beside ours. The copy changes only by plain writes and deletions.
"""

import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from hvdtrain.atomic import PARTIAL_SUFFIX
from hvdtrain.errors import HvdtrainError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.liveness import HEARTBEAT, LOCK
from hvdtrain.terminal import warn

NOT_OF_THE_RUN = ("*.sagemaker-*", f".*{PARTIAL_SUFFIX}", f"*{HEARTBEAT}")
# With one, its deletion could reach S3 before its successor.
LEAST_CHECKPOINTS = 2
_POLL_SECONDS = 2

_Versions = dict[Path, tuple[int, int] | None]


class Mirror:
    def __init__(self, run: Path, uploaded: Path) -> None:
        self._run, self._uploaded = run, uploaded
        self._copied: _Versions = {}

    def restore(self) -> None:
        """From what SageMaker has downloaded."""
        with _copying(self._uploaded, self._run):
            for name in _versions(self._uploaded):
                _copy(self._uploaded / name, self._run / name)
        self._copied = _versions(self._run)
        if _lacks_first_checkpoint(folder := RunFolder(self._run)):
            warn(f"{self._uploaded}: the run's first checkpoint had not reached S3 whole, so it starts from step 0.")
            folder.clear()

    @contextmanager
    def following(self) -> Iterator[None]:
        finished = threading.Event()

        def follow() -> None:
            last_error = ""
            while not finished.wait(_POLL_SECONDS):
                try:
                    self.update()
                except HvdtrainError as error:
                    if str(error) != last_error:
                        warn(f"{error} Until that passes, an interruption loses the newer checkpoints.")
                    last_error = str(error)

        (thread := threading.Thread(target=follow, name="mirror")).start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            self.update()

    def update(self) -> None:
        """New checkpoints come before old ones go, and the summary, which tells of both, comes after."""
        versions, checkpoints = _versions(self._run), RunFolder(self._run).checkpoints.path
        changed = [name for name, version in versions.items() if self._copied.get(name) != version]
        first = [name for name in changed if (self._run / name).is_relative_to(checkpoints)]
        with _copying(self._run, self._uploaded):
            for name in first:
                self._send(name, versions)
            for name in self._copied.keys() - versions.keys():
                (self._uploaded / name).unlink(missing_ok=True)
                del self._copied[name]
                with suppress(OSError):
                    if name.parent.name:
                        (self._uploaded / name.parent).rmdir()
            for name in changed:
                if name not in first:
                    self._send(name, versions)

    def _send(self, name: Path, versions: _Versions) -> None:
        self._copied[name] = None  # so that half a copy is made again, or deleted
        with suppress(FileNotFoundError):  # the run has pruned it meanwhile
            _copy(self._run / name, self._uploaded / name)
            self._copied[name] = versions[name]


def _lacks_first_checkpoint(folder: RunFolder) -> bool:
    """A run that had come further would show more than one, and then the damage is for its owner to judge."""
    listing = folder.checkpoints.listing()
    has_saved = bool(listing) or folder.read_summary().get("checkpoint_step") is not None
    is_ours = (folder.path / LOCK).exists()
    return is_ours and has_saved and len(listing) <= 1 and folder.checkpoints.newest_whole()[0] is None


def _versions(folder: Path) -> _Versions:
    found: _Versions = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(filter(_is_of_the_run, folders))
        for path in (Path(parent, name) for name in files if _is_of_the_run(name)):
            with suppress(FileNotFoundError):
                status = path.stat()
                found[path.relative_to(folder)] = (status.st_size, status.st_mtime_ns)
    return found


def _is_of_the_run(name: str) -> bool:
    return not any(fnmatch(name, pattern) for pattern in NOT_OF_THE_RUN)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch(stat.S_IMODE(source.stat().st_mode) | stat.S_IWUSR)  # a new copy is open to no more people
    shutil.copyfile(source, target)


@contextmanager
def _copying(source: Path, target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HvdtrainError(f"{source} cannot be copied to {target}: {error.strerror}.") from error
