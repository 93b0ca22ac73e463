"""Writes the run folder's logs and summary.

Only rank 0 writes them. Every rank keeps the most recent log lines, which go into its checkpoints."""

import json
import sys
import threading
from typing import Any, TextIO

from hvdtrain.atomic import write_atomically
from hvdtrain.runs import logs
from hvdtrain.runs.folder import FORMAT_VERSION, RunFolder
from hvdtrain.runs.options import TrainOptions
from hvdtrain.runs.records import LogTail, read_records
from hvdtrain.version import VERSION


class Journal:
    def __init__(self, options: TrainOptions) -> None:
        self._options = options
        self._folder: RunFolder | None = None  # None on the ranks that write nothing
        self._tail = LogTail()
        self._summary_lock = threading.Lock()  # the checkpoint writer and the watchdog update it too
        self.screen: TextIO | None = None
        self.summary: dict[str, Any] = {"format": FORMAT_VERSION, "hvdtrain": VERSION}
        self.is_open = False

    def write_to(self, folder: RunFolder) -> None:
        self._folder = folder
        self.screen = (sys.stderr if self._options.json else sys.stdout) if self._options.verbosity else None

    def open(self, table: dict[str, Any], metrics: str) -> None:
        """Rewinds the logs to a checkpoint's `metrics`. Before this call, the logs stay as the last job left them."""
        records = _records_of(metrics)
        self._tail = LogTail()
        for record in records:
            self._tail.add(record["step"], logs.metrics_line(record))
        self.is_open = True
        if self._folder:
            with self._folder.writing(self._folder.path):
                write_atomically(self._folder.table, json.dumps(table, indent=1) + "\n")
                logs.rewind_logs(self._folder, records)

    def missing_from(self, metrics: str) -> list[logs.Record]:
        """Returns the records at the end of another rank's log that this rank has not logged."""
        theirs = _records_of(metrics)
        places = [(record["kind"], record["step"]) for record in theirs]
        last = [(it["kind"], it["step"]) for it in _records_of("".join(self.metrics().splitlines(True)[-1:]))]
        return theirs[places.index(last[0]) + 1 :] if last and last[0] in places else theirs

    def metrics(self) -> str:
        return self._tail.text()

    def tell(self, message: str, on_screen: bool = True) -> None:
        """Adds a message to the text log, and prints it."""
        if self.screen and on_screen:
            print(message + "\n", end="", file=self.screen, flush=True)
        if self._folder:
            logs.append(self._folder, self._folder.text_log, message + "\n")

    def log(self, record: logs.Record) -> None:
        metrics_line = logs.metrics_line(record)
        self._tail.add(record["step"], metrics_line)
        if self._folder:
            logs.append(self._folder, self._folder.metrics, metrics_line)
        if line := logs.text_line(record):
            self.tell(line, on_screen=False)

    def summarise(self, **fields: Any) -> None:
        with self._summary_lock:
            self.summary |= fields
            if self._folder:
                self._folder.write_summary(self.summary)


def _records_of(metrics: str) -> list[logs.Record]:
    return list(read_records(metrics.splitlines(keepends=True), "the checkpoint's metrics.jsonl"))
