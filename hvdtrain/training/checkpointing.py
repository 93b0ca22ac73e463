"""Saves checkpoints, and finds the one to resume from."""

import copy
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import google_crc32c
import numpy as np

from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.paths import some_of
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.runs.checkpoint import Checkpoint, RunState
from hvdtrain.runs.folder import RunFolder
from hvdtrain.terminal import warn
from hvdtrain.training.divergence import check_tensors

_MAX_IN_FLIGHT = 3  # pending saves; each holds a copy of the state, so beyond this training waits for the disk


class Saver:
    """Saves checkpoints in a background thread. Training waits only for the copy to host memory."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.write: Callable[[Checkpoint], None] | None = None  # set on the ranks that keep checkpoints
        self.best: Checkpoint | None = None  # kept in case rank 0 is lost before it has written it
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._in_flight: deque[Future[None]] = deque()

    def save(self, state: RunState, tensors: dict[str, np.ndarray], metrics: str) -> None:
        self._check_ranks_agree(tensors, state.step)
        check_tensors(tensors, state.step)
        checkpoint = Checkpoint(copy.deepcopy(state), tensors, metrics)
        if state.is_best and self._cluster.may_change:
            self.best = checkpoint
        if self.write:
            self.wait(leaving=_MAX_IN_FLIGHT - 1)
            self._in_flight.append(self._thread.submit(self.write, checkpoint))

    def wait(self, leaving: int = 0) -> None:
        """Waits until at most `leaving` saves are pending. Raises the error of any save that has failed."""
        while self._in_flight and (len(self._in_flight) > leaving or self._in_flight[0].done()):
            self._in_flight.popleft().result()
            self._cluster.pulse.tick()

    def raise_if_failed(self) -> None:
        self.wait(leaving=_MAX_IN_FLIGHT)

    def close(self) -> None:
        self._thread.shutdown()

    def _check_ranks_agree(self, tensors: dict[str, np.ndarray], step: int) -> None:
        if self._cluster.size == 1:
            return
        checksum = 0
        for tensor in tensors.values():
            checksum = google_crc32c.extend(checksum, tensor.tobytes())
        everyone = self._cluster.allgather((checksum, self._cluster.host))
        ((usual, _),) = Counter(checksum for checksum, _ in everyone).most_common(1)
        if odd := [f"rank {rank} on {host}" for rank, (own, host) in enumerate(everyone) if own != usual]:
            raise HvdtrainError(
                f"at step {step} the weights of {some_of(odd)} differ from the others', so nothing was saved. "
                "Suspect that host's memory, or unlike hardware. Earlier checkpoints passed this check."
            )


def newest_checkpoint(cluster: Cluster, folder: RunFolder | None) -> Checkpoint | None:
    """Finds the newest intact checkpoint on any host, and sends it to every rank.

    Returns None only if the run has never saved a checkpoint."""
    own, problems = folder.checkpoints.newest_whole() if folder else (None, [])
    if folder and not (own or problems) and (saved := folder.read_summary().get("checkpoint_step")) is not None:
        problems = [f"the checkpoint of step {saved} is gone from {folder.checkpoints.path}"]
    offers = cluster.allgather((own and (own.state.started, own.state.step), problems))
    problems = [problem for _, found in offers for problem in found]
    holders = [rank for rank, (offer, _) in enumerate(offers) if offer]
    if not holders:
        if problems:
            raise InputError(
                f"no checkpoint is whole, so the run cannot resume: {'; '.join(problems)}. "
                "Restore one from a backup, or give --clear_log to start over."
            )
        return None
    checkpoint = cluster.broadcast(own, root=max(holders, key=lambda rank: offers[rank][0] or ()))
    if cluster.rank == 0:
        for problem in problems:
            warn(f"{problem}. Falling back to the checkpoint of step {checkpoint.state.step}.")
    return checkpoint
