"""Decides which ranks hold the run folder: rank 0, and with --replicate_checkpoints one rank on each other host."""

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.membership import Member
from hvdtrain.cluster.seats import has_departed
from hvdtrain.errors import InputError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.liveness import Claimant, RunLock, lock_token
from hvdtrain.runs.options import TrainOptions
from hvdtrain.terminal import warn


class Custody:
    def __init__(self, folder: RunFolder, cluster: Cluster, options: TrainOptions, member: Member | None) -> None:
        self.lock: RunLock | None = None
        self._folder = folder
        self._cluster = cluster
        self._options = options
        self._member = member
        self._must_clear = False

    @property
    def earlier_run(self) -> RunFolder | None:
        """The run folder, if this rank holds its lock and the run in it is to be resumed. Otherwise None."""
        return self._folder if self.lock and not self._must_clear else None

    def claim(self, names: list[str]) -> None:
        """Takes the locks that nobody holds yet, or that a rank holds whose name is no longer among `names`.

        All ranks must call it."""
        cluster = self._cluster
        folder = self._folder
        if cluster.rank == 0 and not self.lock:
            self._take(names)
        token = cluster.broadcast(self.lock and self.lock.token)
        # An object store needs no copies, since every host can reach it.
        replicates = self._options.replicate_checkpoints and folder.address == folder.path and cluster.local_rank == 0
        if replicates and not self.lock and lock_token(folder.path) != token:
            try:
                self._take(names)
            except InputError as error:
                warn(f"{cluster.host} keeps no copy of the checkpoints: {error}")

    def rewind(self, step: int) -> None:
        """Removes from a folder that this rank holds whatever does not belong to the run as it is at `step`."""
        with self._folder.writing(self._folder.path):
            if self.earlier_run:
                self._folder.checkpoints.set_aside_after(step)
            elif self.lock:
                self._folder.clear(self._options.clear_once)
                self._must_clear = False

    def release(self) -> None:
        if self.lock:
            self._folder.hand_over()
            self.lock.release()

    def _take(self, names: list[str]) -> None:
        claimant = Claimant()
        if member := self._member:
            claimant = Claimant(member.seat.name, lambda token: has_departed(token, names), member.confirm)
        self.lock = self._folder.claim(claimant)
        self._must_clear = self._options.clear_log and not self._folder.was_cleared_for(self._options.clear_once)
