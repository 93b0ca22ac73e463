"""`hvdtrain train` on one rank: joins the other ranks, starts up, runs the loop, and records the end."""

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from hvdtrain.cluster.connect import connect
from hvdtrain.cluster.environment import launched_rank, launched_size
from hvdtrain.cluster.membership import Member
from hvdtrain.cluster.monitor import Patience
from hvdtrain.cluster.seats import own_seat
from hvdtrain.cluster.watchdog import Watchdog, joining_in_time
from hvdtrain.runs import preflight
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.goodput import Goodput
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.overrides import table_of
from hvdtrain.training.observers import Callback, CallbackObserver
from hvdtrain.training.observers.trackers.services import check_usable


def train(options: TrainOptions, callback: Callback | None = None) -> tuple[dict[str, Any], int]:
    """Returns the summary and the exit code. Call it inside `noting_stop_signals`."""
    seat = own_seat()
    clocks = Clock(), Goodput(seat.seconds_since_launch() if seat else 0)
    table = table_of(options)
    if launched_rank() == 0 and not (seat and seat.joins):
        preflight.check_writable(preflight.log_dir_of(options, launched_size()))
        if options.tracker:
            check_usable(options.tracker)
    if options.verbosity > 1:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
    patience = Patience(options.hang_timeout, options.slow_timeout)
    with joining_in_time(patience):
        cluster = connect(options, seat)
        member = Member(cluster, seat, patience) if seat else None
        watchdog = member or Watchdog(cluster, patience)

    with ExitStack() as cleanup, watchdog:
        # TensorFlow must not be imported before `connect`.
        from hvdtrain.training.loop import Loop
        from hvdtrain.training.recovery import Recovery
        from hvdtrain.training.session import Session
        from hvdtrain.training.startup import prepare_to_join, start_up
        from hvdtrain.training.stopping import Outcome

        options = replace(options, log_dir=cluster.broadcast(preflight.log_dir_of(options, cluster.size)))
        observer = CallbackObserver(callback) if callback else None
        session = Session(options, cluster, clocks, observer, cleanup, member)
        watchdog.on_failure = session.record_failure
        outcome: Outcome | None
        if member and member.seat.joins:
            replica, state = prepare_to_join(session, *member.wait_for_brief())
            outcome = Recovery(replica, state, session, member).run(None)
        else:
            session.claim()
            replica, batch_norm, state = start_up(table, session)
            if member:
                outcome = Recovery(replica, state, session, member).run(batch_norm)
            else:
                outcome = Loop(replica, batch_norm, state, session).run()
        assert outcome
    if observer and observer.error:
        raise observer.error  # raised only now that the run has been saved
    return session.journal.summary, outcome.exit_code
