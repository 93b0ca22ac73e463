"""The checkpoints of a run folder: adding, pruning and finding them."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from hvdtrain.atomic import PARTIAL_SUFFIX, sync_folder
from hvdtrain.datasets.paths import exists
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.runs.checkpoint import (
    CHECKSUMS,
    FILES,
    STATE,
    Checkpoint,
    DamagedCheckpoint,
    read_checkpoint,
    write_checkpoint,
)
from hvdtrain.stores.path import StorePath
from hvdtrain.terminal import warn

# A step is saved twice if the run stopped before that step's evaluation. The second save gets a suffix, so that nothing
# is overwritten.
_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_SET_ASIDE = "damaged-"

Order = tuple[int, int]  # a checkpoint's step, and which save of that step it is


def checkpoint_order(name: str) -> Order | None:
    """Returns the sort key for a checkpoint's folder name, or None if the name is not a checkpoint's."""
    return (int(match[1]), int(match[2] or 0)) if (match := _NAME.fullmatch(name)) else None


class CheckpointStore:
    def __init__(self, run_dir: Path, check_held: Callable[[], None] = lambda: None) -> None:
        """`check_held` must raise if this job no longer holds the run folder's lock."""
        self.path = run_dir / "checkpoints"
        self._check_held = check_held

    def listing(self) -> list[tuple[int, Path]]:
        """Returns the step and folder of each checkpoint, oldest first."""
        try:
            found = [(order, name) for name in self._names() if (order := checkpoint_order(name))]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise HvdtrainError(
                f"{self.path} cannot be read: {error.strerror}. Its checkpoints may be whole: restore access to it."
            ) from error
        return [(step, self.path / name) for (step, _), name in sorted(found)]

    def describe(self) -> str:
        """Returns a sentence that names the newest checkpoint on disk, or says that there is none."""
        listing = self.listing()
        return f"The newest checkpoint is {listing[-1][1]}." if listing else "No checkpoint has been saved."

    def add(self, checkpoint: Checkpoint, keep: int, keep_best: bool = True) -> Path:
        """Saves a checkpoint, and returns its folder.

        Older checkpoints are pruned only once the new one is on disk. If `keep` is 0, all are kept.
        """
        self.path.mkdir(exist_ok=True)
        partial = self._partial_folder()
        try:
            write_checkpoint(checkpoint, partial)
            sync_folder(partial)
            partial.chmod(self.path.stat().st_mode)
            self._check_held()
            final = partial.rename(self._free_name(checkpoint.state.step))
        finally:
            _delete(partial)
        sync_folder(self.path)
        self._prune(keep, checkpoint.state.best["step"] if checkpoint.state.best and keep_best else None)
        return final

    def newest_whole(self) -> tuple[Checkpoint | None, list[str]]:
        """Returns the newest intact checkpoint, and a description of the damage to each newer checkpoint."""
        problems: list[str] = []
        for _, folder in reversed(self.listing()):
            try:
                return read_checkpoint(folder), problems
            except DamagedCheckpoint as damage:
                problems.append(str(damage))
        return None, problems

    def set_aside_after(self, step: int) -> None:
        """Moves aside the checkpoints after `step`, for a run that resumes from `step`.

        Otherwise, pruning would keep those damaged checkpoints and delete intact ones.
        """
        for later, folder in self.listing():
            if later > step:
                folder.rename(tempfile.mkdtemp(prefix=f"{_SET_ASIDE}{folder.name}-", dir=self.path))

    def remove_partial(self) -> None:
        for folder in self.path.glob(f".*{PARTIAL_SUFFIX}"):
            _delete(folder)

    def clear(self) -> None:
        for folder in [*(folder for _, folder in self.listing()), *self.path.glob(f"{_SET_ASIDE}step-*")]:
            _delete(folder)
        self.remove_partial()

    def _names(self) -> list[str]:
        # An object store has no renames, so a checkpoint counts once its checksum file exists.
        if isinstance(self.path, StorePath):
            return [name.removesuffix(f"/{CHECKSUMS}") for name in self.path.objects()]
        return [entry.name for entry in self.path.iterdir()]

    def _partial_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix=".", suffix=PARTIAL_SUFFIX, dir=self.path))

    def _free_name(self, step: int) -> Path:
        taken = [int(folder.suffix[1:] or 0) for saved, folder in self.listing() if saved == step]
        return self.path / (f"step-{step:08}" + (f".{max(taken) + 1}" if taken else ""))

    def _prune(self, keep: int, best_step: int | None) -> None:
        listing = self.listing()
        by_step = dict(listing)
        kept = {*list(by_step.values())[-keep:], by_step.get(best_step or -1)}
        for _, folder in listing:
            if folder not in kept:
                self._check_held()
                # Rename first, so that a kill during deletion leaves no damaged checkpoint.
                _delete(folder.rename(self._partial_folder()))


def open_checkpoints(run: Path, which: str | None = None) -> Iterator[Checkpoint]:
    """Yields the checkpoints that `which` selects: latest, best, all, a step, or None for the run's default.

    `run` is a run folder or a single checkpoint's folder.
    """
    if exists(run / STATE):
        yield read_checkpoint(run)
        return
    store = CheckpointStore(run)
    by_step = dict(store.listing())
    if not by_step:
        raise InputError(f"{run}: has no checkpoints. Give a run's --log_dir, or one checkpoint's folder.")
    if which == "all":
        yield from map(read_checkpoint, by_step.values())
        return
    if which is None or which in ("latest", "best"):
        newest, problems = store.newest_whole()
        if newest is None:
            raise InputError(f"{run}: no checkpoint is whole: {'; '.join(problems)}.")
        for problem in problems:
            warn(f"{problem}. Using the checkpoint of step {newest.state.step}.")
        if (which or newest.state.default_checkpoint()) == "latest":
            yield newest
            return
        if newest.state.best is None:
            raise InputError(f"{run}: has not been evaluated yet, so no checkpoint is the best.")
        which = str(newest.state.best["step"])
    if not which.isdecimal() or int(which) not in by_step:
        steps = ", ".join(map(str, by_step))
        raise InputError(f"{run}: has no checkpoint {which!r}. Give latest, best or one of the steps {steps}.")
    yield read_checkpoint(by_step[int(which)])


def _delete(folder: Path) -> None:
    """Deletes a checkpoint's own files, and leaves any other files that the user has put in its folder."""
    for file in [*(folder / name for name in FILES), *folder.glob(f".*{PARTIAL_SUFFIX}")]:
        file.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
