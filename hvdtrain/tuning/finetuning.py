"""`finetune`: prepares the data, tunes, trains and writes a report. A restart reuses the work that is already done."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.environment import launched_rank, launched_size
from hvdtrain.cluster.monitor import Patience
from hvdtrain.cluster.watchdog import join_job
from hvdtrain.datasets.paths import require_existing, require_local
from hvdtrain.datasets.prepare.destination import OtherSet
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.prepare.settings import given_source
from hvdtrain.datasets.prepare.workers import local_workers, usable_cores
from hvdtrain.datasets.shards.manifest import load_manifest
from hvdtrain.datasets.sources.opening import Given
from hvdtrain.datasets.sources.readings import Doubt
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.extras import require_extra
from hvdtrain.runs import preflight
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.report import RecordedRun, report_html
from hvdtrain.strategy.loading import load_table
from hvdtrain.strategy.user_code import require_named_by_user
from hvdtrain.terminal import say
from hvdtrain.training.main import train
from hvdtrain.training.stopping import StopRequests
from hvdtrain.tuning.measurements import log_beside, read_log, write_file
from hvdtrain.tuning.options import FinetuneOptions
from hvdtrain.tuning.session import Tuning, finished_log

if TYPE_CHECKING:
    from hvdtrain.training.observers import Callback

TABLE_NAME = "table.yaml"
_PREPARED_SIDE = 256


def finetune(
    source: Path | None, options: FinetuneOptions, callback: "Callback | None" = None
) -> tuple[dict[str, Any], int]:
    """Returns the run's summary and the exit code. Call it inside `noting_stop_signals`."""
    if options.log_dir is None:
        raise InputError("give --log_dir, the folder for the run.")
    clock = Clock()
    given = given_source(source, options.train, options.validation)
    request = options.request()
    require_extra("report", "matplotlib", "The report")
    log_dir = preflight.log_dir_of(options, launched_size())
    is_tuned = launched_rank() == 0 and _look_at_folder(given, log_dir, options)

    cluster, watchdog = join_job(options, Patience(options.hang_timeout, options.slow_timeout))
    with watchdog:
        log_dir, is_tuned = cluster.broadcast((log_dir, is_tuned))
        table = log_dir / TABLE_NAME
        stop = StopRequests(clock, options.time_limit)
        try:
            data_dir = _prepared(given, options.data_dir or log_dir / "data", options, cluster, stop)
        except Doubt as doubt:
            words = ["--log_dir", str(options.log_dir), "--budget", f"{options.budget:g}"]
            raise InputError(doubt.with_commands("finetune", words)) from doubt
        except OtherSet as other:
            fix = "another --data_dir" if options.data_dir else "another --log_dir, or start again with --clear_log"
            raise InputError(f"{other.cause} Choose {fix}.") from other
        if not is_tuned:
            settled = replace(options, data_dir=data_dir, label_base=None)
            Tuning(settled, cluster, Clock(), stop, is_ceiling=True).write(table, request)
        loaded = cluster.broadcast(load_table(table) if cluster.rank == 0 else None)
        assert loaded is not None
        for role, name in loaded.user_code():  # the run folder may come from someone else, so its code is not trusted
            if json.dumps(name) not in json.dumps(request, default=str):
                require_named_by_user(name, table, role=role)

    training = options.for_training(
        strategy=str(table),
        table=loaded,
        data_dir=data_dir,
        log_dir=log_dir,
        label_base=None,
        time_limit=options.time_limit and options.time_limit - clock.this_start,
    )
    summary, exit_code = train(training, callback)
    report = log_dir / "report.html" if summary.get("status") == "done" and exit_code == EXIT_DONE else None
    if report and cluster.rank == 0:
        write_file(report, report_html([RecordedRun.read(log_dir)]))
    return summary | {"table": str(table), "report": report and str(report)}, exit_code


def _look_at_folder(given: Given, log_dir: Path, options: FinetuneOptions) -> bool:
    """Checks the sources and the run folder before any slow work. Returns whether the folder has a tuned table."""
    require_local(log_dir)
    for source in [given] if isinstance(given, Path) else given.values():
        require_existing(source)
        if not load_manifest(source) and log_dir.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--log_dir {log_dir}: lies among the images in {source}. Choose a folder outside it.")
    preflight.check_writable(log_dir)
    if options.clear_log:
        return False
    table = log_dir / TABLE_NAME
    has_begun = bool(RunFolder(log_dir).checkpoints.listing())
    if has_begun and table.exists() and read_log(log_beside(table)) is None:
        say(f"{log_beside(table)} cannot be read. The run goes on with {table}; flags that shape a table do not apply.")
        return True
    if finished_log(table, options.request(), "--clear_log"):
        return True
    if has_begun:
        raise InputError(f"{log_dir}: holds a run with no {TABLE_NAME}. Choose another --log_dir, or give --clear_log.")
    return False


def _prepared(given: Given, dest: Path, options: FinetuneOptions, cluster: Cluster, stop: StopRequests) -> Path:
    """Prepares the images on rank 0, and returns the prepared folder.

    A host that cannot see the result prepares its own copy, which is byte-identical."""
    if isinstance(given, Path) and load_manifest(given):
        return given

    def on_done(report: Callable[[], None]) -> None:
        report()
        cluster.pulse.tick()
        stop.leave_if_wanted()

    def prepare_here() -> str:
        with local_workers(usable_cores()) as run:

            def run_tasks(
                function: Callable[[Any], Any], tasks: Sequence[Any], report: Callable[[], None]
            ) -> list[Any]:
                return run(function, tasks, lambda: on_done(report))

            return prepare(
                given,
                dest,
                [max([_PREPARED_SIDE, *(math.ceil(size / 0.875) for size in options.sizes)])],
                val_fraction=options.val_fraction,
                needs_validation=True,
                max_skipped=options.max_skipped,
                layout=options.layout,
                label_base=options.label_base,
                path_column=options.path_column,
                label_column=options.label_column,
                class_columns=options.class_columns,
                overwrite=options.clear_log and not options.data_dir,
                run_tasks=run_tasks,
            ).signature

    with cluster.pulse.doing("preparing the images", slow=True):
        signature = cluster.broadcast(prepare_here() if cluster.rank == 0 else None)
        if cluster.local_rank == 0 and getattr(load_manifest(dest), "signature", None) != signature:
            prepare_here()
        cluster.barrier()
    return dest
