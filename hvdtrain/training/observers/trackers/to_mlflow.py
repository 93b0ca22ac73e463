"""Sends a run to MLflow. The server assigns run ids, so a resumed run is found again by a tag."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from hvdtrain.terminal import warn
from hvdtrain.training.observers.trackers.content import DEFAULT_PROJECT, REPLACED, RUN_ID, Point, TrackedRun, row_of

_STATUSES = {"done": "FINISHED", "stopped": "KILLED"}


class MlflowWriter:
    def __init__(self, run: TrackedRun) -> None:
        self._run = run
        self._id = ""
        self._logged: set[tuple[str, int]] = set()

    def connect(self) -> str:
        self._client = client = MlflowClient()
        found = self._find_or_create()
        self._logged = self._steps_of(found)
        next_row = max((row_of(key.partition("/")[0], step) + 1 for key, step in self._logged), default=0)
        if self._run.is_rewind_of(found.data.tags, next_row):
            client.set_tag(found.info.run_id, REPLACED, f"from step {self._run.step}", synchronous=True)
            if found.info.status == "RUNNING":
                client.set_terminated(found.info.run_id, "KILLED")
            return self.connect()
        self._id = found.info.run_id
        parameters = _as_text(self._run.parameters)
        first = found.data.params
        # MLflow cannot overwrite a parameter, but a resumed run may have a longer table or a lower learning rate. So
        # changes are stored as tags.
        changed = {f"changed.{key}": value for key, value in parameters.items() if first.get(key, value) != value}
        tags = changed | _as_text(self._run.details) | {RUN_ID: self._run.id}
        for key in found.data.tags.keys() - tags.keys():
            if key.startswith(("result.", "changed.")):  # left by an earlier start
                client.delete_tag(self._id, key)
        new = [Param(key, value) for key, value in parameters.items() if key not in first]
        client.log_batch(self._id, params=new, tags=[RunTag(*it) for it in tags.items()], synchronous=True)
        client.update_run(self._id, "RUNNING")
        return self._address(found.info.experiment_id)

    def add(self, points: Sequence[Point]) -> None:
        new = {
            (key, point.step): Metric(key, value, round(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
            if ((key := _allowed(name)), point.step) not in self._logged
        }
        if new:
            self._client.log_batch(self._id, metrics=list(new.values()), synchronous=True)
            self._logged |= new.keys()

    def finish(self, result: dict[str, Any]) -> None:
        tags = [RunTag(f"result.{key}", value) for key, value in _as_text(result).items()]
        self._client.log_batch(self._id, tags=tags, synchronous=True)
        self._client.set_terminated(self._id, _STATUSES.get(result["status"], "FAILED"))

    def _find_or_create(self) -> Run:
        """Returns the MLflow run to log to, creating it if necessary.

        `mlflow run`, Azure ML and Databricks create the run themselves, and pass its id in MLFLOW_RUN_ID."""
        client = self._client
        run = self._run
        tags = {RUN_ID: run.id}
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if given_id := os.environ.get("MLFLOW_RUN_ID"):
            given = client.get_run(given_id)
            if given.data.tags.get(RUN_ID, run.id) == run.id and REPLACED not in given.data.tags:
                return given
            warn(f"MLFLOW_RUN_ID={given_id} holds the steps of another training, so this one goes to a child run.")
            tags["mlflow.parentRunId"] = given_id
            experiment = given.info.experiment_id
        if not experiment:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        for found in client.search_runs([experiment], f"tags.`{RUN_ID}` = '{run.id}'"):
            if REPLACED not in found.data.tags:
                return found
        return client.create_run(experiment, round(1000 * run.started), tags, run.name)

    def _steps_of(self, run: Run) -> set[tuple[str, int]]:
        keys = [key for key in run.data.metrics if key.startswith(("train/", "eval/"))]
        return {(key, it.step) for key in keys for it in self._client.get_metric_history(run.info.run_id, key)}

    def _address(self, experiment: str) -> str:
        server = urlsplit(self._client.tracking_uri)
        if server.scheme not in ("http", "https"):
            return f"run {self._id} of experiment {experiment}"
        without_password = server._replace(netloc=server.netloc.rpartition("@")[2]).geturl()
        return f"{without_password.rstrip('/')}/#/experiments/{experiment}/runs/{self._id}"


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    return {_allowed(key): str(value) for key, value in values.items() if value is not None}


def _allowed(key: str) -> str:
    """Replaces characters that MLflow forbids in a name. One rejected name would fail its whole batch."""
    return re.sub(r"[^/\w.\- ]", "_", key)
