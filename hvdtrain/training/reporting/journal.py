"""Everything that a run says. Only rank 0 writes; every rank keeps the latest metrics, which go into checkpoints."""

import json
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from hvdtrain.atomic import write_atomically
from hvdtrain.runs import logs
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.folder import FORMAT_VERSION, RunFolder
from hvdtrain.runs.options import TrainOptions
from hvdtrain.runs.records import LogTail, read_records
from hvdtrain.terminal import wants_columns
from hvdtrain.training.reporting.columns import Columns
from hvdtrain.training.reporting.tensorboard import EventFile
from hvdtrain.training.reporting.trackers.feed import Feed
from hvdtrain.version import VERSION

Callback = Callable[[logs.Record], bool | None]


class Journal:
    def __init__(self, folder: RunFolder | None, options: TrainOptions, callback: Callback | None) -> None:
        """`folder` is None on the ranks that stay silent."""
        self._folder, self._options, self._callback = folder, options, callback
        self._columns = Columns() if wants_columns(self._screen) else None
        self._tail = LogTail()
        self._events: EventFile | None = None
        self._tracker: Feed | None = None
        self._summary_lock = threading.Lock()  # the checkpoint writer and the watchdog update it too
        self.summary: dict[str, Any] = {"format": FORMAT_VERSION, "hvdtrain": VERSION}
        self.is_open = False
        self.callback_wants_stop = False
        self.callback_error: BaseException | None = None

    def open(self, table: dict[str, Any], step: int, metrics: str) -> None:
        """Until now, the logs have been left as the last job left them."""
        records = list(read_records(metrics.splitlines(keepends=True), "the checkpoint's metrics.jsonl"))
        for record in records:
            self._tail.add(record["step"], logs.metrics_line(record))
        self.is_open = True
        if self._folder:
            with self._folder.writing(self._folder.path):
                write_atomically(self._folder.table, json.dumps(table, indent=1) + "\n")
                logs.rewind_logs(self._folder, records)
            self._events = EventFile(self._folder, step) if self._options.tensorboard else None

    def start_tracker(self, state: RunState) -> None:
        if self._folder and self._options.tracker:
            self._tracker = Feed(self._options, state, self.summary, self._folder.metrics.read_text())

    def tell_tracker_result(self) -> None:
        if self._tracker:
            self._tracker.finish(self.summary)

    def close_tracker(self) -> None:
        if self._tracker:
            self._tracker.close()

    def metrics(self) -> str:
        return self._tail.text()

    def tell(self, message: str, on_screen: bool = True) -> None:
        if self._folder is None:
            return
        if on_screen:
            self._show(message)
        logs.append(self._folder, self._folder.text_log, message + "\n")

    @property
    def _screen(self) -> TextIO:
        return sys.stderr if self._options.json else sys.stdout

    def _show(self, text: str) -> None:
        if self._options.verbosity:
            print(text + "\n", end="", file=self._screen, flush=True)

    def log(self, record: logs.Record) -> None:
        metrics_line = logs.metrics_line(record)
        self._tail.add(record["step"], metrics_line)
        if self._folder is None:
            return
        logs.append(self._folder, self._folder.metrics, metrics_line)
        if self._tracker:
            self._tracker.add(record)
        if line := logs.text_line(record):
            self._show(self._columns.text(record) if self._columns else line)
            self.tell(line, on_screen=False)
        try:
            if self._callback and self._callback(dict(record)):
                self.callback_wants_stop = True
        except (Exception, SystemExit) as error:
            self._callback, self.callback_error, self.callback_wants_stop = None, error, True

    def plot(self, record: logs.Record) -> None:
        if self._events:
            self._events.add(record)

    def summarise(self, **fields: Any) -> None:
        with self._summary_lock:
            self.summary |= fields
            if self._folder:
                self._folder.write_summary(self.summary)
