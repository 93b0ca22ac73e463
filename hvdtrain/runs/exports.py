"""The models that --export_checkpoints writes: one for each checkpoint that is kept."""

import shutil
from collections.abc import Callable
from pathlib import Path

from hvdtrain.atomic import PARTIAL_SUFFIX
from hvdtrain.runs.folder import RunFolder


def add_export(folder: RunFolder, step: int, write: Callable[[Path], None]) -> None:
    """Exports the model at `step`. Older exports are pruned only once the new one is complete."""
    final = _export_of(folder, step)
    partial = folder.exports / f".step{PARTIAL_SUFFIX}"
    with folder.writing(final):
        try:
            write(partial)
            folder.check_held()
            shutil.rmtree(final, ignore_errors=True)
            partial.rename(final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        kept = {_export_of(folder, saved) for saved, _ in folder.checkpoints.listing()}
        for export in set(folder.exports.glob("step-" + "[0-9]" * 8)) - kept:
            shutil.rmtree(export)


def _export_of(folder: RunFolder, step: int) -> Path:
    return folder.exports / f"step-{step:08}"
