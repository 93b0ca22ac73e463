"""`hvdtrain train` on one rank: joins the other ranks, starts up, runs the loop, and records the end."""

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from hvdtrain.cluster.environment import launched_rank, launched_size
from hvdtrain.cluster.monitor import Patience
from hvdtrain.cluster.watchdog import join_job
from hvdtrain.runs import preflight
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.overrides import table_of
from hvdtrain.training.observers import Callback, CallbackObserver
from hvdtrain.training.observers.trackers.services import check_usable


def train(options: TrainOptions, callback: Callback | None = None) -> tuple[dict[str, Any], int]:
    """Returns the summary and the exit code. Call it inside `noting_stop_signals`."""
    clock = Clock()
    table = table_of(options)
    if launched_rank() == 0:
        preflight.check_writable(preflight.log_dir_of(options, launched_size()))
        if options.tracker:
            check_usable(options.tracker)
    if options.verbosity > 1:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
    cluster, watchdog = join_job(options, Patience(options.hang_timeout, options.slow_timeout))

    with ExitStack() as cleanup, watchdog:
        # TensorFlow must not be imported before `join_job`.
        from hvdtrain.training.loop import Loop
        from hvdtrain.training.session import Session
        from hvdtrain.training.startup import start_up

        options = replace(options, log_dir=cluster.broadcast(preflight.log_dir_of(options, cluster.size)))
        observer = CallbackObserver(callback) if callback else None
        session = Session(options, cluster, clock, observer, cleanup)
        watchdog.on_failure = session.record_failure
        replica, batch_norm, state = start_up(table, session)
        outcome = Loop(replica, batch_norm, state, session).run()
        session.record_end(state, outcome)
    if observer and observer.error:
        raise observer.error  # raised only now that the run has been saved
    return session.journal.summary, outcome.exit_code
