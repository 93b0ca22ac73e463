"""Keeps a copy of the run folder in the folder that SageMaker uploads.

The run does not write there directly, for two reasons. The uploader is not known to follow the rename that completes a
checkpoint, and it puts its own temporary files beside ours. The copy is changed only by plain writes and deletions.
"""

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
from hvdtrain.stores.mirror import Mirror, files_in
from hvdtrain.terminal import warn

NOT_OF_THE_RUN = ("*.sagemaker-*", f".*{PARTIAL_SUFFIX}", f"*{HEARTBEAT}")
# If only one checkpoint were kept, its deletion could reach S3 before the next checkpoint does.
LEAST_CHECKPOINTS = 2
_POLL_SECONDS = 2


class UploadedCopy:
    def __init__(self, run: Path, uploaded: Path) -> None:
        self._run = run
        self._uploaded = uploaded
        self._mirror = Mirror(run, lambda name, file: _copy(file, uploaded / name), self._remove, _is_not_of_the_run)

    def restore(self) -> None:
        """Fills the run folder with what SageMaker has downloaded."""
        with _copying(self._uploaded, self._run):
            names = files_in(self._uploaded, self._mirror.is_mirrored)
            for name in names:
                _copy(self._uploaded / name, self._run / name)
            self._mirror.note_received(names)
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
        """Copies new checkpoints first, then the files that refer to them, and only then deletes old files."""
        checkpoints = RunFolder(self._run).checkpoints.path.name
        if self._run.exists():
            with _copying(self._run, self._uploaded):
                names = self._mirror.push(lambda name: (not name.startswith(f"{checkpoints}/"), name), lambda: None)
                self._mirror.delete(self._mirror.gone(names))

    def _remove(self, name: str) -> None:
        (self._uploaded / name).unlink(missing_ok=True)
        if "/" in name:
            with suppress(OSError):  # it is not empty yet
                (self._uploaded / name).parent.rmdir()


def _lacks_first_checkpoint(folder: RunFolder) -> bool:
    """Returns whether the run was interrupted before its first checkpoint was fully uploaded.

    A run that got further would have more than one checkpoint folder, and then the user must decide how to handle the
    damage.
    """
    listing = folder.checkpoints.listing()
    has_saved = bool(listing) or folder.read_summary().get("checkpoint_step") is not None
    is_ours = (folder.path / LOCK).exists()
    return is_ours and has_saved and len(listing) <= 1 and folder.checkpoints.newest_whole()[0] is None


def _is_not_of_the_run(name: str) -> bool:
    return any(fnmatch(part, pattern) for part in name.split("/") for pattern in NOT_OF_THE_RUN)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # A new copy is readable by no more users than its source.
    target.touch(stat.S_IMODE(source.stat().st_mode) | stat.S_IWUSR)
    shutil.copyfile(source, target)


@contextmanager
def _copying(source: Path, target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HvdtrainError(f"{source} cannot be copied to {target}: {error.strerror}.") from error
