"""Servers for the tests, all on loopback, and readers of what the trackers hold."""

import gzip
import json
import os
import signal
import struct
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from tests.jobs import TIMEOUT
from tests.ports import free_port


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class MlflowServer:
    """The real one, on SQLite. It is read through its REST interface, as its own pages do."""

    def __init__(self, program, folder):
        self._program = program
        self._folder = folder
        self._process = None
        self._port = free_port()
        self.address = f"http://127.0.0.1:{self._port}"

    def start(self):
        words = ["server", "--host", "127.0.0.1", "--port", str(self._port), "--workers", "1"]
        self._process = subprocess.Popen(
            [self._program, *words, "--backend-store-uri", f"sqlite:///{self._folder}/mlflow.db"],
            cwd=self._folder,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_TRACKING_URI": self.address},
            start_new_session=True,
        )
        wait_until(self._answers)

    def kill(self):
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    def runs(self):
        experiments = [it["experiment_id"] for it in self._ask("experiments/search", max_results=10)["experiments"]]
        return self._ask("runs/search", experiment_ids=experiments).get("runs", [])

    def history(self, key):
        if not (runs := self.runs()):
            return []
        query = urlencode({"run_id": runs[0]["info"]["run_id"], "metric_key": key, "max_results": 10_000})
        return sorted(
            (int(it["step"]), it["value"]) for it in self._ask(f"metrics/get-history?{query}").get("metrics", [])
        )

    def _answers(self):
        assert self._process.poll() is None
        with suppress(OSError), urlopen(f"{self.address}/health", timeout=5):
            return True
        return False

    def _ask(self, call, **fields):
        body = json.dumps(fields).encode() if fields else None
        request = Request(f"{self.address}/api/2.0/mlflow/{call}", body, {"Content-Type": "application/json"})
        with urlopen(request, timeout=60) as answer:
            return json.load(answer)


class WandbStandIn(ThreadingHTTPServer):
    """Answers the few calls that W&B's client makes for a run, and keeps its history as the client files it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WandbHandler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}  # by id, oldest first
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def rows(self, run_id):
        return [json.loads(line) for _, line in sorted(self.runs[run_id].lines.items())]

    def answer(self, query, variables):
        project = {"id": "p", "name": "hvdtrain", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, SimpleNamespace(lines={}, summary="{}", config="{}"))
            run.config = variables.get("config") or run.config
            bucket = {"id": name, "name": name, "project": project, "config": run.config}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "RunResumeStatus" in query:
            run = self.runs.get(variables["name"])
            known = run and {
                "id": variables["name"],
                "name": variables["name"],
                "config": run.config,
                "wandbConfig": '{"t": 1}',
                "summaryMetrics": run.summary,
                "historyLineCount": len(run.lines),
                "historyTail": json.dumps([line for _, line in sorted(run.lines.items())[-1:]]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
            }
            return {"model": project | {"bucket": known}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}

    def store(self, run_id, files):
        if history := files.get("wandb-history.jsonl"):
            self.runs[run_id].lines |= dict(enumerate(history["content"], history["offset"]))
        if summary := files.get("wandb-summary.json"):
            self.runs[run_id].summary = summary["content"][-1]
        return {}


class _WandbHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        call = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("file_stream"):
            answer = self.server.store(self.path.split("/")[-2], call.get("files") or {})
        else:
            answer = {"data": self.server.answer(call["query"], call.get("variables") or {})}
        reply = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


def offline_runs():
    """Each file that `wandb sync` would upload: its id, config, rows, summary and exit code."""
    return [_read_run(file) for file in sorted(Path(os.environ["WANDB_DIR"]).glob("wandb/offline-run-*/*.wandb"))]


def _read_run(file):
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    run = {"config": {}, "rows": [], "summary": {}}
    for record in map(Record.FromString, _leveldb_records(file.read_bytes())):
        match record.WhichOneof("record_type"):
            case "run":
                run["id"] = record.run.run_id
            case "config" | "summary" as kind:
                run[kind] |= values(getattr(record, kind).update)
            case "history":
                run["rows"].append(values(record.history.item))
            case "exit":
                run["exit_code"] = record.exit.exit_code
    return run


def _leveldb_records(data, block=32768, header=7):
    # after W&B's own header, of the same length as a fragment's
    at = header
    pending = b""
    while at + header <= len(data):
        if (room := block - at % block) < header:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending = pending + data[at + header : at + header + length]
        at = at + header + length
        if kind in (1, 4):  # whole, or the last fragment
            yield pending
            pending = b""
