"""A run folder in an object store. The job works in a local copy, and a background thread uploads the changes."""

import hashlib
import shutil
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.locations import cache_dir
from hvdtrain.runs.checkpoint import CHECKSUMS, FILES, DamagedCheckpoint, read_checkpoint
from hvdtrain.runs.checkpoint_store import Order, checkpoint_order
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.liveness import HEARTBEAT, LOCK, Claimant, RunLock, read_heartbeat
from hvdtrain.stores.client import Damaged, Entry, Unreachable, patience_seconds
from hvdtrain.stores.lease import HOLDER_ID, LEASE, Lease
from hvdtrain.stores.mirror import Mirror
from hvdtrain.stores.path import StorePath
from hvdtrain.stores.transfers import fetch, in_parallel
from hvdtrain.terminal import warn

_POLL_SECONDS = 5
_LOGS_EVERY_SECONDS = 30
_LAST_WORDS_SECONDS = 20
_MOST_BYTES_PULLED = 64 << 20  # the download limit for a file or folder that is neither a checkpoint nor a log


def folder_to_work_in(log_dir: Path) -> RunFolder:
    return MirroredFolder(log_dir) if isinstance(log_dir, StorePath) else RunFolder(log_dir)


class MirroredFolder(RunFolder):
    """A local run folder that is mirrored to an object store.

    The store has no atomic renames, so the order of operations keeps it consistent. A checkpoint's checksum file is
    uploaded last and deleted first. The summary is uploaded after the checkpoint that it names. Old checkpoints are
    deleted only once a newer one has been uploaded.
    """

    def __init__(self, address: StorePath) -> None:
        super().__init__(cache_dir() / "runs" / address.local_name())
        self.address: StorePath = address
        private = [LOCK, LEASE, HOLDER_ID, HEARTBEAT, f".{HEARTBEAT}", self.stop_file.name]
        self._mirror = Mirror(
            self.path,
            send=lambda name, file: (address / name).upload(file, self._confirm_held),
            remove=lambda name: (address / name).delete(self._confirm_held),
            is_private=private.__contains__,
        )
        self._lease: Lease | None = None
        self._newest_sent: Order = (0, 0)
        self._pushing = threading.Lock()
        self._has_news = threading.Event()
        self._leaving = threading.Event()
        self._failure: Exception | None = None

    def claim(self, claimant: Claimant | None = None) -> RunLock:
        claimant = claimant or Claimant()
        if not (self.address / LEASE).is_file():
            RunFolder(self.address).refuse_foreign_files()
        try:
            lock = super().claim(claimant)
        except InputError as error:
            raise InputError(f"{self.address}, in its local copy {error}") from error
        try:
            with self.writing(self.path):
                self.path.chmod(0o700)  # other users may not have access to the bucket
                self._take_over(claimant)
        except BaseException:
            self._leaving.set()
            if self._lease:
                self._lease.abandon()
            lock.release()
            raise
        threading.Thread(target=self._keep_pushing, name="mirror", daemon=True).start()
        return lock

    def raise_if_failed(self) -> None:
        super().raise_if_failed()
        if self._lease:
            self._lease.raise_if_lost()
        if self._failure:
            raise self._undelivered(self._failure) from self._failure

    def write_summary(self, summary: dict[str, Any]) -> None:
        super().write_summary(summary)
        self._has_news.set()  # triggers an upload; the summary is written after each checkpoint

    def clear(self, job_name: str | None = None) -> None:
        """Clears the run locally and in the store, and waits until the store is up to date.

        The old run must be gone from the store before `job_name` is recorded, and before the new run takes its first
        step.
        """
        with self._pushing:
            super().clear()
            self._mirror.delete(sorted(self._mirror.gone(self._mirror.files()), key=self._place, reverse=True))
            self._newest_sent = (0, 0)
            super().clear(job_name)
        self._push()

    def deliver(self, on_progress: Callable[[], None]) -> None:
        if self._lease:
            try:
                self._push(on_progress)
            except (Unreachable, Damaged, InputError, OSError) as error:
                raise self._undelivered(error) from error

    def hand_over(self) -> None:
        if not self._lease or self._leaving.is_set():
            return
        lease = self._lease
        self._leaving.set()

        def last_words() -> None:
            with suppress(HvdtrainError, OSError):
                self._push()
                lease.release()

        (thread := threading.Thread(target=last_words, daemon=True)).start()
        thread.join(min(_LAST_WORDS_SECONDS, patience_seconds()))
        lease.abandon()  # if the lease was not released, the next start on this host knows that this copy is ahead

    def _take_over(self, claimant: Claimant) -> None:
        (self.path / HEARTBEAT).unlink(missing_ok=True)
        self._lease = Lease(
            self.address, self.path, lambda: self._note(claimant), claimant.token, claimant.has_departed
        )
        self.last_heartbeat = self._lease.earlier_note

        saved: dict[Order, dict[str, Entry]] = defaultdict(dict)
        others: dict[str, Entry] = {}
        for name, entry in self.address.objects().items():
            if self._mirror.is_mirrored(name):
                (saved[order] if (order := self._checkpoint_of(name)) else others)[name] = entry
        whole = {order: files for order, files in saved.items() if any(Path(it).name == CHECKSUMS for it in files)}
        self._empty(keeping_after=max(whole, default=(-1, 0)) if self._lease.is_inherited else None)
        self._mirror.abandon(name for order in saved.keys() - whole for name in saved[order])
        self._pull_checkpoints(whole)
        self._pull_others(others)
        self._pass_on_stop_file()

    def _note(self, claimant: Claimant) -> dict[str, Any] | None:
        """Returns the note for the lease, just before each renewal. A rank that is cut off renews nothing."""
        claimant.confirm()
        return read_heartbeat(self.path)

    def _empty(self, keeping_after: Order | None) -> None:
        """Empties the local copy, because the store is authoritative.

        Checkpoints newer than `keeping_after` are kept, because the previous job in this copy failed to upload them.
        """
        kept = {self.path / LOCK, self.path / HOLDER_ID, self.checkpoints.path}
        if keeping_after:
            kept |= {it for _, it in self.checkpoints.listing() if (checkpoint_order(it.name) or ()) > keeping_after}
        for path in {*self.path.iterdir(), *self.checkpoints.path.glob("*")} - kept:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _pull(self, objects: dict[str, Entry]) -> None:
        in_parallel(lambda name: fetch(self.address / name, objects[name], self.path / name), [*objects])
        self._mirror.note_received(objects)

    def _pull_checkpoints(self, whole: dict[Order, dict[str, Entry]]) -> None:
        """Downloads checkpoints, newest first, until one is intact. Older ones get empty placeholder files."""
        has_one = False
        for order, files in sorted(whole.items(), reverse=True):
            if has_one:
                self._mirror.stand_in(files)
            elif self._pull_checkpoint(files):
                has_one = True
                self._newest_sent = order

    def _pull_checkpoint(self, files: dict[str, Entry]) -> bool:
        """Downloads a checkpoint, and returns whether it is intact.

        A damaged checkpoint will be set aside, so a second download confirms that the damage is in the store itself.
        """
        folder = Path(min(files)).parent
        self._pull(files)
        if not _is_damaged(self.path / folder):
            return True
        first = [_digest(self.path / name) for name in files]
        for name in files:
            (self.path / name).unlink()
        self._pull(files)
        is_the_same = first == [_digest(self.path / name) for name in files]
        is_sound = not _is_damaged(self.path / folder)
        if not (is_sound or is_the_same):
            raise HvdtrainError(
                f"{self.address / folder.as_posix()}: two downloads were damaged, each in its own way. "
                "The store is left as it is. Check this host's memory, and any proxy on the way."
            )
        return is_sound

    def _pull_others(self, objects: dict[str, Entry]) -> None:
        sizes: Counter[str] = Counter()
        for name, entry in objects.items():
            sizes[name.partition("/")[0]] += entry.size
        bulky = {top for top, size in sizes.items() if size > _MOST_BYTES_PULLED} - {it.name for it in self._files()}
        self._mirror.stand_in(name for name in objects if name.partition("/")[0] in bulky)
        self._pull({name: entry for name, entry in objects.items() if name.partition("/")[0] not in bulky})

    def _keep_pushing(self) -> None:
        """Uploads changes in a loop, and keeps retrying through an outage of any length.

        If uploads keep failing while the store is reachable, the job ends, because it could otherwise train for days
        without saving.
        """
        assert self._lease
        refused_since = None
        pushed = time.monotonic()
        while not self._failure:
            is_due = self._has_news.wait(_POLL_SECONDS) or time.monotonic() - pushed > _LOGS_EVERY_SECONDS
            if is_due:
                self._has_news.clear()
            if self._leaving.is_set():
                return
            try:
                if is_due or refused_since:
                    self._push()
                    pushed = time.monotonic()
                self._pass_on_stop_file()
                refused_since = None
            except Exception as error:
                if isinstance(error, Unreachable) and not self._lease.is_fresh():
                    warn(f"{error} Training goes on, with its checkpoints only in {self.path}.")
                    continue
                if refused_since is None:
                    refused_since = time.monotonic()
                    warn(f"an upload failed: {error}")
                if time.monotonic() - refused_since > patience_seconds():
                    self._failure = error

    def _push(self, on_progress: Callable[[], None] = lambda: None) -> None:
        with self._pushing:
            names = self._mirror.push(self._place, on_progress)
            newest = max(filter(None, map(self._checkpoint_of, names)), default=(-1, 0))
            is_superseded = newest >= self._newest_sent  # false if another program is emptying the cache
            self._newest_sent = max(newest, self._newest_sent)
            gone = [name for name in self._mirror.gone(names) if is_superseded or not self._checkpoint_of(name)]
            self._mirror.delete(sorted(gone, key=self._place, reverse=True))

    def _pass_on_stop_file(self) -> None:
        if (request := self.address / self.stop_file.name).is_file():
            # Delete first, or the job might end before the deletion and stop again when resumed.
            request.delete(self._confirm_held)
            self.stop_file.touch()

    def _place(self, name: str) -> tuple[object, ...]:
        """Returns a file's sort key for uploading.

        Older checkpoints come first, because a newer checkpoint may name one of them as the best.
        """
        if order := self._checkpoint_of(name):
            return 0, order, Path(name).name == CHECKSUMS
        return 1, name == self.summary.name, name

    def _checkpoint_of(self, name: str) -> Order | None:
        parts = name.split("/")
        is_within = len(parts) == 3 and parts[0] == self.checkpoints.path.name and parts[2] in FILES
        return checkpoint_order(parts[1]) if is_within else None

    def _confirm_held(self) -> None:
        assert self._lease
        self.check_held()
        self._lease.confirm()

    def _undelivered(self, cause: Exception) -> HvdtrainError:
        return HvdtrainError(
            f"{str(cause).rstrip('.')}. What has not reached {self.address} is in {self.path}. "
            "Run the same command again on this host, without --clear_log, to upload its checkpoints."
        )


def _is_damaged(checkpoint: Path) -> bool:
    try:
        read_checkpoint(checkpoint)
    except InputError as error:  # resuming reports a newer format, and --clear_log deletes it
        return isinstance(error, DamagedCheckpoint)
    return False


def _digest(file: Path) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
