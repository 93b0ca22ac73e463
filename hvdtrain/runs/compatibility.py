"""Which table a resumed run follows, and whether a job may continue from a checkpoint."""

from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.runs.checkpoint import RunState, ShippedTable
from hvdtrain.runs.job import Job
from hvdtrain.strategy.changes import changes_to_the_past
from hvdtrain.strategy.loading import build_table, load_table, shipped_tables, stored_table
from hvdtrain.strategy.overrides import Overrides, as_the_run_began, override, settle_ranks
from hvdtrain.strategy.plan import Plan
from hvdtrain.strategy.syntax import Document
from hvdtrain.strategy.table import Table


def shipped_table_of(table: Table) -> ShippedTable | None:
    """Returns the shipped table that `table` was loaded from, if it was."""
    for name, path in shipped_tables().items():
        if Path(table.source_name).resolve() == path.resolve():
            return ShippedTable(name, load_table(path).source_values)
    return None


def table_to_resume(
    table: Table, flags: Overrides, state: RunState, started_with: str | None
) -> tuple[Table, ShippedTable | None]:
    """Returns the table that a resumed run follows, and the shipped table that it comes from.

    A shipped table may change between releases, so a run that started from one continues with the version that it
    stored. `started_with` is the `--strategy` in the run's log, which is needed for checkpoints that do not name their
    shipped table.
    """
    stored = stored_table(state.table)

    def settled(table: Table) -> Table:
        return as_the_run_began(settle_ranks(table, stored.ranks or 1, flags.num_gpus, stored.ranks), stored)

    if not (today := shipped_table_of(table)):
        return settled(table), None
    began = state.shipped_table
    was_started_with_it = Path(started_with or "").stem.replace("_", "-") == today.name
    if began is None and was_started_with_it and settled(table).to_json() != stored.to_json():
        began = ShippedTable(today.name, stored.to_json())
    if began is None or began.name != today.name or began == today:
        return settled(table), today
    return settled(override(build_table(Document(table.source_name, began.values)), flags)), began


def stored_plan(state: RunState) -> Plan:
    table = stored_table(state.table)
    if table.synthetic:
        return Plan(table, table.synthetic.train)
    sources = [f"{phase.data_dir}/{phase.prefix}" for phase in table.phases]
    if table.ranks is None or not all(isinstance(state.data.get(it, {}).get("images"), int) for it in sources):
        raise InputError("the checkpoint's state.json lacks the ranks or the data of its table. Undo the edit to it.")
    return Plan(table, [state.data[source]["images"] for source in sources])


def check_can_resume(job: Job, state: RunState, log_dir: Path, has_diverged: bool) -> list[str]:
    """Raises if the job would change the data or the steps that the run has already trained on.

    Returns the changes that are allowed only because the run has diverged.
    """
    old = stored_plan(state)
    changes = _changes_to_data(job, state, old) + changes_to_the_past(
        old, job.plan, state.step, has_diverged, job.is_multi_label
    )
    if changes:
        raise InputError(
            f"{log_dir} holds a run at step {state.step}, which this command would change:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Undo that to resume (its table is strategy.json there), choose another --log_dir, or give --clear_log."
        )
    return changes_to_the_past(old, job.plan, state.step, False, job.is_multi_label) if has_diverged else []


def _changes_to_data(job: Job, state: RunState, old: Plan) -> list[str]:
    changes = []
    if (classes := tuple(state.model.get("class_names") or ())) != job.class_names:
        differing = sorted(set(classes) ^ set(job.class_names))[:3]
        changes.append(f"classes: were {len(classes)}, now {len(job.class_names)} (not in both: {differing})")
    if (was_multi_label := state.model.get("multi_label", False)) != job.is_multi_label:
        changes.append(f"the data was {'multi' if was_multi_label else 'single'}-label, and now is not")
    used = [f"{it.settings.data_dir}/{it.settings.prefix}" for it in old.phases if it.start_step < state.step]
    now = job.data_identity()
    for source in dict.fromkeys([*used, f"{old.table.eval.data_dir}/{old.table.eval.prefix}"]):
        if source in now and (was := state.data.get(source)) and was != now[source]:
            described = [
                f"{data.get('images', 0):,} images, fingerprint {data.get('fingerprint')!s:.12}"
                for data in (was, now[source])
            ]
            changes.append(f"data {source}: was {described[0]}; now {described[1]}")
    return changes
