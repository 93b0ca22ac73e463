"""From a table to an engine that is ready for its next step."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hvdtrain.cluster.connect import Cluster
from hvdtrain.engine.engine import Engine
from hvdtrain.engine.execution import Execution
from hvdtrain.engine.warm_up import warm_up
from hvdtrain.errors import InputError
from hvdtrain.input.randomness import ORDER_VERSION
from hvdtrain.models.fingerprint import check_model_unchanged, model_fingerprint
from hvdtrain.runs.checkpoint import Checkpoint, RunState
from hvdtrain.runs.compatibility import check_can_resume
from hvdtrain.runs.job import Job
from hvdtrain.runs.options import JobOptions
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.user_code import note_named_by_user
from hvdtrain.strategy.overrides import as_the_run_began, settle_ranks
from hvdtrain.strategy.table import Evaluation, Table
from hvdtrain.training.agreement import check_ranks_agree
from hvdtrain.training.checkpointing import newest_checkpoint
from hvdtrain.training.data_access import open_data
from hvdtrain.training.initial_model import new_model, resumed_model, settle_model
from hvdtrain.training.input_resources import allot_resources
from hvdtrain.training.reporting.announcements import describe_start
from hvdtrain.training.run_record import RunRecord
from hvdtrain.training.stopping import Goals
from hvdtrain.training.teacher_score import describe_teacher

_Identities = dict[str, dict[str, Any]]  # entries of `RunState.data`


def start_up(table: Table, record: RunRecord) -> tuple[Engine, RunState]:
    """All that can refuse a command comes before the run folder changes, so a typo deletes nothing."""
    cluster, options, earlier = record.cluster, record.options, record.earlier_run

    # What has this run done so far?
    resumed = newest_checkpoint(cluster, earlier)
    if resumed:
        table = settle_ranks(table, cluster.size, options.num_gpus, resumed.state.table["ranks"])
        table = as_the_run_began(table, stored_table(resumed.state.table))
    else:
        settled = cluster.broadcast(earlier.settled_ranks() if earlier else None)
        table = settle_ranks(table, cluster.size, options.num_gpus, settled)
    with record.doing("reading the pretrained weights", "compile", slow=True):
        table = settle_model(table, cluster, resumed)
    note_named_by_user(table.model)

    # Is this the same job on every rank, and the job that was stopped?
    job = open_data(table, options, cluster, record.stop, resumed.state.step if resumed else 0)
    check_ranks_agree(cluster, job, options)
    goals = Goals(job.plan, options)
    remedies = check_can_resume(job, resumed.state, record.folder.address, record.has_diverged) if resumed else []

    with record.doing("building the model", "compile", slow=True):
        engine = build_engine(job, cluster, options, resumed)
        models = _model_identity(engine, resumed, record.folder.address) | _teacher_identity(engine, resumed)
        teachers_score = cluster.broadcast(describe_teacher(engine) if cluster.rank == 0 and not resumed else None)
    state = _run_state(engine, resumed, models)

    record.open(state, resumed, job.plan)
    for line in describe_start(engine, state, options):
        record.journal.tell(line)
    if teachers_score:
        record.journal.tell(teachers_score)
    for change in remedies:
        record.journal.tell(f"The run had diverged, so this change applies from step {state.step} on: {change}")

    if goals.leave_work(state):
        with record.doing("compiling", "compile", slow=True):
            warm_up(engine, state.step, record.journal.tell, record.wants_to_stop)
    # Batch norm sees the parts of a slice, so a resumed run must cut the same, even with more memory.
    state.splits = engine.execution.parts_per_slice
    return engine, state


def build_engine(job: Job, cluster: Cluster, options: JobOptions, resumed: Checkpoint | None) -> Engine:
    if resumed and resumed.state.order_version > ORDER_VERSION:
        raise InputError(f"this run uses sample order {resumed.state.order_version}, which needs a newer hvdtrain.")
    execution = Execution.for_training(job.plan, cluster, options.overlap, resumed.state.splits if resumed else None)
    precision = execution.precision
    spec, model, tensors = resumed_model(job, resumed, precision) if resumed else new_model(job, cluster, precision)
    resources = allot_resources(job, cluster, options, resumed.state.step if resumed else 0)
    return Engine(job, cluster, model, spec, tensors, execution, resources, options.bucket_mb)


def _model_identity(engine: Engine, resumed: Checkpoint | None, log_dir: Path) -> _Identities:
    """The fingerprint of a user's model function. Refuses to resume with one that has been edited."""
    spec, cluster = engine.network.spec, engine.cluster
    if ":" not in spec.name:
        return {}
    fingerprint = resumed.state.data.get("model") if resumed else None
    if cluster.rank == 0:
        check_model_unchanged(spec, fingerprint, log_dir, to_train=True)
        shape = (*min(engine.job.table.image_sizes()), 3) if spec.takes_images else spec.input_shape
        fingerprint = fingerprint or model_fingerprint(spec, cast(tuple[int, ...], shape))
    return {"model": cluster.broadcast(fingerprint or {})}


def _teacher_identity(engine: Engine, resumed: Checkpoint | None) -> _Identities:
    """Refuses to resume with a teacher that would give other answers."""
    if not engine.teaching:
        return {}
    identity = engine.teaching.identity
    stored = resumed.state.data.get("teacher", {}) if resumed else {}
    if changed := [key for key in stored if stored[key] != identity.get(key)]:
        what = "weights" if changed[0] == "fingerprint" else f"settings ({', '.join(changed)})"
        raise InputError(
            f"{engine.job.table.place('teacher')}: teacher: its {what} have changed since this run began. Restore "
            "them, choose another --log_dir, or give --clear_log."
        )
    return {"teacher": identity}


def _run_state(engine: Engine, resumed: Checkpoint | None, models: _Identities) -> RunState:
    job, execution = engine.job, engine.execution
    state = resumed.state if resumed else RunState(engine.cluster.broadcast(time.time()), {}, {}, {}, ORDER_VERSION, [])
    if resumed:
        _forget_unlike_scores(state, stored_table(state.table).eval, job.table.eval)
    return replace(
        state,
        table=job.table.to_json(),
        model=engine.network.spec.to_json(),
        data=job.data_identity() | models,
        splits=execution.parts_per_slice,
        precision=execution.precision,
    )


def _forget_unlike_scores(state: RunState, was: Evaluation, now: Evaluation) -> None:
    """Earlier scores that measured something else are no mark to beat."""
    beside = {"batch_size", "every_epochs", "enabled", "plateau", "raw_weights", "sets"}
    if was.model_dump(exclude=beside) != now.model_dump(exclude=beside):
        state.best = None
        (state.evaluation or {}).pop("plateau", None)
