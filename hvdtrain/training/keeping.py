"""Which ranks hold a run folder, and which of their checkpoints the job starts from."""

from contextlib import ExitStack
from pathlib import Path

from hvdtrain.cluster.connect import Cluster
from hvdtrain.errors import InputError
from hvdtrain.runs.checkpoint import Checkpoint
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.liveness import RunLock, lock_token
from hvdtrain.terminal import warn


def claim_folder(cluster: Cluster, log_dir: Path, replicate: bool, cleanup: ExitStack) -> RunLock | None:
    """Rank 0 holds the run folder. With `replicate`, so does one rank on each host that has a folder of its own."""
    lock = RunFolder(log_dir).claim() if cluster.rank == 0 else None
    token = cluster.broadcast(lock and lock.token)
    if replicate and cluster.rank > 0 and cluster.local_rank == 0 and lock_token(log_dir) != token:
        try:
            lock = RunFolder(log_dir).claim()
        except InputError as error:
            warn(f"{cluster.host} keeps no copy of the checkpoints: {error}")
    if lock:
        cleanup.callback(lock.release)
    return lock


def newest_checkpoint(cluster: Cluster, folder: RunFolder | None) -> Checkpoint | None:
    """The newest whole copy on any host, sent to every rank. None only for a run that has never saved."""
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
