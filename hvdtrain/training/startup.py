"""Starts or resumes a run: turns its table into a replica that is ready for the next step."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from pydantic import TypeAdapter

from hvdtrain.errors import InputError
from hvdtrain.input.randomness import ORDER_VERSION
from hvdtrain.models.fingerprint import check_model_unchanged, model_fingerprint
from hvdtrain.runs.checkpoint import Checkpoint, RunState
from hvdtrain.runs.compatibility import check_can_resume, shipped_table_of, table_to_resume
from hvdtrain.runs.logs import logged_strategy
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.overrides import settle_ranks
from hvdtrain.strategy.table import Evaluation, Table
from hvdtrain.strategy.user_code import note_named_by_user
from hvdtrain.tasks.distillation import Distillation
from hvdtrain.tasks.feature_distillation import FeatureDistillation
from hvdtrain.tasks.user_parts import Fingerprints
from hvdtrain.training.agreement import check_ranks_agree, differences, job_facts
from hvdtrain.training.announcements import describe_start
from hvdtrain.training.building import build_replica
from hvdtrain.training.checkpointing import newest_checkpoint
from hvdtrain.training.data_access import open_data
from hvdtrain.training.frozen_features import with_frozen_features
from hvdtrain.training.initial_model import settle_model
from hvdtrain.training.precise_bn import PreciseBN
from hvdtrain.training.replica import PhaseExecution, Replica
from hvdtrain.training.session import Session
from hvdtrain.training.stopping import Goals
from hvdtrain.training.warm_up import warm_up

_Identities = dict[str, dict[str, Any]]  # entries of `RunState.data`
_UNDO = "Undo the change, choose another --log_dir, or give --clear_log."


def start_up(table: Table, session: Session) -> tuple[Replica, PreciseBN, RunState]:
    """Returns everything that the training loop needs. All ranks must call it.

    Every check that can reject the command runs before the run folder is changed, so a typo deletes nothing."""
    cluster = session.cluster
    options = session.options
    earlier = session.custody.earlier_run
    session.has_diverged = cluster.any_rank(earlier and earlier.read_summary().get("diverged"))

    # Find the checkpoint to resume from, if any, and complete the table.
    resumed = newest_checkpoint(cluster, earlier)
    if resumed:
        started_with = cluster.broadcast(logged_strategy(earlier) if earlier else None)
        table, shipped = table_to_resume(table, options, resumed.state, started_with)
    else:
        shipped = shipped_table_of(table)
        settled = cluster.broadcast(earlier.settled_ranks() if earlier else None)
        table = settle_ranks(table, cluster.size, options.num_gpus, settled)
    with session.doing("reading the pretrained weights", "compile", slow=True):
        table = settle_model(table, cluster, resumed)
    note_named_by_user(name for _, name in table.user_code())

    # Check that every rank has the same job, and that it matches the job being resumed.
    job = open_data(table, options, cluster, session.stop, resumed.state.step if resumed else 0)
    check_ranks_agree(cluster, job, options)
    goals = Goals(job.plan, options)
    remedies = check_can_resume(job, resumed.state, session.folder.address, session.has_diverged) if resumed else []
    with session.doing("building the model", "compile", slow=True):
        replica, fingerprints = build_replica(job, cluster, options, resumed, session.stop.leave_if_wanted)
        identities = _model_identity(replica, resumed, session.folder.address) | _teacher_identity(replica, resumed)
        identities |= _code_identity(job.table, cluster.broadcast(fingerprints), resumed, session.has_diverged)
        teachers_score = _describe_teacher(replica) if cluster.rank == 0 and not resumed else None
        cluster.barrier()
    state = replace(_run_state(replica, resumed, identities), shipped_table=shipped)

    session.open(state, resumed, job.plan)
    for line in describe_start(replica, state, options):
        session.journal.tell(line)
    if shipped and shipped != shipped_table_of(table):
        session.journal.tell(f"The run goes on with the version of {shipped.name} that it stored.")
    if teachers_score:
        session.journal.tell(teachers_score)
    for change in remedies:
        session.journal.tell(f"The run had diverged, so this change applies from step {state.step} on: {change}")

    if goals.has_work_left(state):
        with session.doing("computing the backbone's features", "train", slow=True):
            replica = with_frozen_features(replica, state.step)
        with session.doing("compiling", "compile", slow=True):
            replica = warm_up(replica, state.step, session.journal.tell, session.wants_to_stop)
    # Batch norm sees each part of a slice separately, so a resumed run must split slices the same way, even with more
    # memory.
    state.splits = replica.parts_per_slice
    return replica, PreciseBN(replica, resumed.tensors if resumed else None), state


def prepare_to_join(session: Session, brief: dict[str, Any], step: int) -> tuple[Replica, RunState]:
    """Builds and compiles a replica alone, for a job that is at about `step`. It gets its tensors when it joins."""
    cluster = session.cluster
    options = session.options
    state = TypeAdapter(RunState).validate_python(brief["state"] | {"step": step})
    table = stored_table(state.table)
    note_named_by_user(name for _, name in table.user_code())  # rank 0 has checked them
    job = open_data(table, options, cluster, session.stop, step)
    if listed := differences(job_facts(cluster, job, options), brief["facts"]):
        raise InputError(f"it differs from the job: {listed}.")
    without_tensors = Checkpoint(state, {}, "")
    with cluster.pulse.doing("compiling", slow=True):
        replica, fingerprints = build_replica(job, cluster, options, without_tensors)
        _model_identity(replica, without_tensors, session.folder.address)
        _teacher_identity(replica, without_tensors)
        _code_identity(table, fingerprints, without_tensors, has_diverged=False)
        phases = tuple(map(PhaseExecution, replica.parts_per_slice, brief["overlaps"]))
        wanted = replace(replica, phases=phases, evaluation_batch_size=brief["evaluation_batch_size"])
        replica = warm_up(wanted, step, lambda message: None)
    if (replica.phases, replica.evaluation_batch_size) != (phases, wanted.evaluation_batch_size):
        raise InputError("it runs out of memory where the other ranks do not.")
    session.prepare_to_join(state, job.plan)
    return replica, state


def _model_identity(replica: Replica, resumed: Checkpoint | None, log_dir: Path) -> _Identities:
    """Returns the fingerprint of a user's model function. Refuses to resume with one that has been edited."""
    spec = replica.learner.network.spec
    if ":" not in spec.name:
        return {}
    fingerprint = resumed.state.data.get("model") if resumed else None
    if replica.cluster.rank == 0:
        check_model_unchanged(spec, fingerprint, log_dir, to_train=True)
        shape = (*min(replica.job.table.image_sizes()), 3) if spec.takes_images else spec.input_shape
        fingerprint = fingerprint or model_fingerprint(spec, cast(tuple[int, ...], shape))
    return {"model": replica.cluster.broadcast(fingerprint or {})}


def _teacher_identity(replica: Replica, resumed: Checkpoint | None) -> _Identities:
    """Returns what determines the teacher's outputs. Refuses to resume if the teacher has changed."""
    if not isinstance(task := replica.learner.task, Distillation | FeatureDistillation):
        return {}
    stored = resumed.state.data.get("teacher", {}) if resumed else {}
    if changed := [key for key in stored if stored[key] != task.identity.get(key)]:
        what = "weights" if changed[0] == "fingerprint" else f"settings ({', '.join(changed)})"
        raise InputError(
            f"{replica.job.table.place('teacher')}: teacher: its {what} have changed since this run began. {_UNDO}"
        )
    return {"teacher": task.identity}


def _code_identity(
    table: Table, fingerprints: Fingerprints, resumed: Checkpoint | None, has_diverged: bool
) -> _Identities:
    """Returns the fingerprints of the user's own code. Refuses to resume if that code has been edited.

    Edits are allowed after a divergence. An edited metric is also allowed, but resets the run's best score."""
    stored = resumed.state.data.get("code", {}) if resumed else {}
    for (role, name), path in table.user_code().items():
        was = stored.get(f"{role} {name}")
        now = fingerprints.get(f"{role} {name}")
        if not (resumed and was and now) or (len(was) == len(now) and np.allclose(was, now, rtol=1e-3, atol=1e-4)):
            continue
        if role == "metric":
            _forget_scores(resumed.state)
        elif not has_diverged:
            raise InputError(
                f"{table.place(*path)}: {role} {name}: no longer computes what it did when this run began. {_UNDO}"
            )
    return {"code": fingerprints} if fingerprints else {}


def _describe_teacher(replica: Replica) -> str | None:
    """Returns a line with the teacher's top-1 at the student's smallest image size."""
    phase = min(replica.job.plan.phases, key=lambda it: it.settings.image_size)
    split = replica.job.training_split(phase)
    if not (split and isinstance(task := replica.learner.task, Distillation)):
        return None
    return task.describe_teacher(split, phase.settings.image_size, replica.learner.xla)


def _run_state(replica: Replica, resumed: Checkpoint | None, identities: _Identities) -> RunState:
    job = replica.job
    if resumed:
        state = resumed.state
        if not _measure_the_same(stored_table(state.table).eval, job.table.eval):
            _forget_scores(state)
    else:
        state = RunState(replica.cluster.broadcast(time.time()), {}, {}, {}, ORDER_VERSION, [])
    return replace(
        state,
        table=job.table.to_json(),
        model=replica.learner.network.spec.to_json(),
        data=job.data_identity() | identities,
        splits=replica.parts_per_slice,
        precision=job.table.precision_on(replica.cluster.device.is_gpu),
    )


def _measure_the_same(was: Evaluation, now: Evaluation) -> bool:
    beside = {"batch_size", "every_epochs", "enabled", "metrics", "plateau", "raw_weights", "sets"}
    return was.model_dump(exclude=beside) == now.model_dump(exclude=beside)


def _forget_scores(state: RunState) -> None:
    """Resets the best score and the plateau count, because earlier scores are not comparable with the new ones."""
    state.best = None
    (state.evaluation or {}).pop("plateau", None)
