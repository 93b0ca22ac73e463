"""The checks before training that need neither TensorFlow nor other ranks."""

import tempfile
import time
from pathlib import Path

from hvdtrain.datasets.paths import require_local
from hvdtrain.errors import InputError
from hvdtrain.locations import user_path
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.job import open_job
from hvdtrain.runs.options import DEFAULT_LOG_DIR, TrainOptions
from hvdtrain.stores.path import StorePath
from hvdtrain.strategy.micro_batches import parts_per_slice
from hvdtrain.strategy.overrides import settle_ranks, table_of


def log_dir_of(options: TrainOptions, ranks: int) -> Path:
    """Returns the run folder, with `{time}` and `{ranks}` filled in.

    A synthetic table is a smoke test, so by default each start of one gets its own folder.
    """
    pattern = options.log_dir
    if pattern is None and options.model_dir and "://" not in options.model_dir:
        pattern = Path(options.model_dir)
    if pattern is None:
        stamped = Path("runs", Path(options.strategy).stem + "-{time}-np{ranks}")
        pattern = stamped if table_of(options).synthetic else DEFAULT_LOG_DIR
    filled = str(pattern).replace("{time}", time.strftime("%Y%m%d-%H%M%S")).replace("{ranks}", str(ranks))
    if not isinstance(log_dir := user_path(filled), StorePath):
        require_local(log_dir)
    return log_dir


def check_writable(log_dir: Path) -> None:
    """Raises if `log_dir` cannot be written, and leaves no files behind.

    An object store is only listed, because the first write there must be the one that takes the lease.
    """
    if isinstance(log_dir, StorePath):
        log_dir.is_dir()
        return
    try:
        nearest = next(folder for folder in (log_dir.absolute(), *log_dir.absolute().parents) if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"--log_dir {log_dir}: cannot be written: {error.strerror}. Choose another.") from error


def check(options: TrainOptions, ranks: int, check_data: bool = True) -> None:
    log_dir = log_dir_of(options, ranks)
    first_start = None if options.clear_log else RunFolder(log_dir).settled_ranks()
    table = settle_ranks(table_of(options), ranks, options.num_gpus, first_start)
    if check_data:
        parts_per_slice(open_job(table, options.data_dir, options.label_base, stage_dir=options.stage_dir).plan, ranks)
    check_writable(log_dir)
