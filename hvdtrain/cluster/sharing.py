"""Distributes independent tasks over MPI ranks. Rank 0 hands out the tasks, and every rank runs some."""

from collections.abc import Callable, Sequence
from typing import Any

from hvdtrain.cluster.bridges import keep_mpi_off_bridges
from hvdtrain.cluster.environment import launched_size
from hvdtrain.cluster.loopback import keep_to_loopback
from hvdtrain.errors import HvdtrainError, InputError

# Takes a function, its tasks, and a callback for each finished task. Returns the results in the order of the tasks.
RunTasks = Callable[[Callable[[Any], Any], Sequence[Any], Callable[[], None]], list[Any]]


def share_work(lead: Callable[[RunTasks], None], run_here: RunTasks) -> None:
    """Calls `lead` on rank 0, passing it a function that runs tasks on all ranks.

    Every rank must call `share_work`. The other ranks run the tasks that they receive until `lead` returns.
    """
    keep_to_loopback()
    keep_mpi_off_bridges()
    from mpi4py import MPI
    from mpi4py.util import pkl5

    world: Any = pkl5.Intracomm(MPI.COMM_WORLD)  # for messages over 2 GB
    if world.size != launched_size():
        raise InputError(
            f"{launched_size()} processes were started, but MPI sees {world.size}. "
            "Start them with mpirun or `srun --mpi=pmix`, or run a single one."
        )

    def work(function: Callable[[Any], Any], tasks: Sequence[Any], on_done: Callable[[], None]) -> Any:
        try:
            outcome: Any = run_here(function, tasks, on_done)
        except Exception as error:  # rank 0 raises it later, so that no rank is left waiting
            outcome = error if isinstance(error, HvdtrainError) else HvdtrainError(f"rank {world.rank}: {error!r}")
        return world.gather(outcome)

    def run_everywhere(function: Callable[[Any], Any], tasks: Sequence[Any], on_done: Callable[[], None]) -> list[Any]:
        unreported = iter(tasks)

        def report_round() -> None:  # assumes that the other ranks progress at about the same speed
            for _ in zip(range(world.size), unreported, strict=False):
                on_done()

        _, own = world.scatter([(function, tasks[rank :: world.size]) for rank in range(world.size)])
        results: list[Any] = [None] * len(tasks)
        for rank, outcome in enumerate(work(function, own, report_round)):
            if isinstance(outcome, HvdtrainError):
                raise outcome
            results[rank :: world.size] = outcome
        return results

    if world.rank > 0:
        while share := world.scatter(None):
            work(share[0], share[1], lambda: None)
        return
    try:
        lead(run_everywhere)
    finally:
        world.scatter([None] * world.size)
