"""Keeps a run going in the same processes while ranks are lost, leave and join.

Every rank holds the whole state. After a change, the rank that is furthest hands its state to those that are behind."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import tensorflow as tf

from hvdtrain.cluster.membership import Member
from hvdtrain.cluster.seats import Place
from hvdtrain.metrics.findings import Scores
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.goodput import Accounts
from hvdtrain.training.agreement import job_facts
from hvdtrain.training.input_resources import share_host_caches
from hvdtrain.training.loop import Loop
from hvdtrain.training.precise_bn import PreciseBN
from hvdtrain.training.replica import PhaseExecution, Replica
from hvdtrain.training.session import Session
from hvdtrain.training.stopping import Outcome

# Under XLA, pieces of slices need new programs. After a change, the ranks first take this many steps on whole slices,
# which costs about as much as compiling, and is often long enough for a replacement to arrive.
_STEPS_BEFORE_COMPILING = 200


@dataclass
class _Handover:
    """What a rank needs besides the tensors to go on from where another one is."""

    run: RunState
    log: str
    scores: Scores | None
    phases: tuple[PhaseExecution, ...]
    clock: dict[str, float]
    this_start: float
    goodput: Accounts
    known_losses: int
    names: list[str]


class Recovery:
    def __init__(self, replica: Replica, run: RunState, session: Session, member: Member) -> None:
        self._replica = replica
        self._run = run
        self._session = session
        self._member = member
        self._cluster = replica.cluster
        self._grain = replica.grain
        self._has_state = not member.seat.joins
        self._known_losses = 0
        self._names: list[str] = []
        member.step = lambda: run.step
        member.on_leaving = session.leave

    def run(self, batch_norm: PreciseBN | None) -> Outcome:
        """Trains until the run is over. A joining rank has no `batch_norm` yet."""
        session = self._session
        loop = Loop(self._replica, batch_norm, self._run, session) if batch_norm else None
        # A model with collectives inside it runs only on its own number of ranks.
        if loop and self._cluster.rank == 0 and not self._replica.job.table.sync_batch_norm:
            self._member.announce(self._brief(), min(it.global_batch for it in self._replica.job.plan.phases))
        while True:
            if loop and (outcome := loop.run()) and self._member.finish(outcome.exit_code):
                return outcome
            session.goodput.interrupt()
            self._cluster.pulse.recover()
            try:
                loop = self._regroup(self._member.regroup(self._has_state))
            except Exception as error:
                if not self._member.is_interrupted_by(error):
                    raise
                loop = None

    def _brief(self) -> dict[str, Any]:
        replica = self._replica
        return {
            "state": asdict(self._run),
            "facts": job_facts(self._cluster, replica.job, self._session.options),
            "overlaps": [phase.overlap for phase in replica.phases],
            "evaluation_batch_size": replica.evaluation_batch_size,
        }

    def _regroup(self, place: Place) -> Loop:
        """Brings every rank of the new group to the same state. A further loss may interrupt it at any collective."""
        cluster = self._cluster
        session = self._session
        run = self._run
        with cluster.pulse.doing("recovering", slow=True):
            handover = self._agree(place)
            replica = self._replica = self._replica.regrouped(self._grain)
            run.splits = replica.parts_per_slice
            session.regroup(run, replica.job.plan, place)
            assert replica.allreduce
            replica.allreduce.connect(replica.learner.zero_sums())
        whole = replace(replica, grain=None)
        has_work_for_all = cluster.size <= replica.job.plan.slices * min(replica.parts_per_slice)
        regroup_at = None
        if replica.learner.xla and place.names != handover.names and has_work_for_all and replica.cuts_slices:
            replica = whole.with_evaluators_of(replica)
            regroup_at = run.step + _STEPS_BEFORE_COMPILING
        batch_norm = PreciseBN(replica)
        batch_norm.forget_measurements(run.step)
        for loss in place.losses[handover.known_losses :]:
            session.journal.tell(loss, on_screen=False)
        session.journal.tell(
            f"{'Saving' if place.is_last else 'Going on'} at step {run.step} on {cluster.size} rank(s)."
        )
        return Loop(replica, batch_norm, run, session, regroup_at)

    def _agree(self, place: Place) -> _Handover:
        """Takes the state of the furthest rank.

        A rank applies an update only after a complete allreduce. So the ranks are at most one step apart, and the
        furthest one's state is right."""
        cluster = self._cluster
        session = self._session
        replica = self._replica
        run = self._run
        own = (run.step, (run.evaluation or {}).get("step") == run.step) if self._has_state else (-1, False)
        everyone = cluster.allgather(own)
        source = everyone.index(max(everyone))
        as_of = time.monotonic()
        handover = cluster.broadcast(self._handover() if cluster.rank == source else None, source)
        state = replica.learner.state
        is_any_behind = min(everyone)[0] < handover.run.step
        # Batch norm's statistics also change between steps, where a phase freezes the backbone.
        variables = state.variables() if is_any_behind else state.statistics()
        values = [cluster.broadcast(it.numpy() if cluster.rank == source else None, source) for it in variables]
        if min(everyone)[0] < 0:
            kept = {phase: it.numpy() for phase, it in replica.resources.features.items() if cluster.rank == source}
            features = cluster.broadcast(kept, source)
            replica.resources.features = {phase: tf.identity(it) for phase, it in features.items()}
            share_host_caches(replica.resources, replica.job, cluster, session.options, handover.run.step, own[0] >= 0)

        # No collective follows, so a rank has either all of the new state or none.
        if cluster.rank != source:
            state.restore(list(zip(variables, values, strict=True)))
            vars(run).update(vars(handover.run))
            session.scores = handover.scores
            session.clock.adopt(handover.clock, handover.this_start, as_of)
            session.goodput.adopt(handover.goodput, as_of)
        session.is_saved &= own == everyone[source]
        session.skipped_steps = int(state.counters["skipped"].numpy())
        if len(place.losses) > handover.known_losses and not place.is_last:  # or the restart will count it
            session.goodput.count_interruption()
        self._replica = replace(replica, phases=handover.phases).with_evaluators_of(replica)
        self._has_state = True
        self._member.report_caught_up()
        self._known_losses = len(place.losses)
        self._names = place.names
        for record in session.journal.missing_from(handover.log):
            session.report(record)
        return handover

    def _handover(self) -> _Handover:
        session = self._session
        return _Handover(
            self._run,
            session.journal.metrics(),
            session.scores,
            self._replica.phases,
            session.clock.reading(),
            session.clock.this_start,
            session.goodput.reading(),
            self._known_losses,
            self._names,
        )
