"""Makes sure, before step 0, that all ranks are about to run the same job."""

import json
from importlib.metadata import version
from typing import Any

from hvdtrain.cluster.connect import Cluster
from hvdtrain.errors import InputError
from hvdtrain.runs.job import Job
from hvdtrain.runs.options import TrainOptions
from hvdtrain.version import VERSION

# The flags that affect when ranks communicate, and so must be the same on all ranks.
_SHARED_FLAGS = (
    "bucket_mb",
    "log_every",
    "log_samples",
    "max_steps",
    "overlap",
    "save_checkpoints_steps",
    "target_top1",
    "target_top5",
    "whole_slices",
)


def check_ranks_agree(cluster: Cluster, job: Job, options: TrainOptions) -> None:
    own = job_facts(cluster, job, options)
    # A broadcast, so that no rank has to hold every other rank's table.
    first_host, first = cluster.broadcast((cluster.host, own))
    complaint = None
    if listed := differences(own, first):
        complaint = f"rank {cluster.rank} on {cluster.host} differs from rank 0 on {first_host}: {listed}."
    if complaint := next(filter(None, cluster.allgather(complaint)), None):
        raise InputError(complaint)


def job_facts(cluster: Cluster, job: Job, options: TrainOptions) -> dict[str, Any]:
    """Returns what must be the same on every rank, as JSON values."""
    import keras
    import tensorflow as tf

    facts = {
        "version of": {"hvdtrain": VERSION, "TensorFlow": tf.__version__, "Keras": keras.__version__},
        "device": "GPU" if cluster.device.is_gpu else "CPU",
        "table": job.table.to_json(),
        "data": job.data_identity(),
        "flag": {f"--{flag}": getattr(options, flag) for flag in _SHARED_FLAGS},
    }
    if cluster.has_horovod:
        facts["version of Horovod"] = version("horovod")
    return _flatten(json.loads(json.dumps(facts)))


def differences(own: dict[str, Any], theirs: dict[str, Any]) -> str:
    differing = [name for name in theirs | own if theirs.get(name) != own.get(name)]
    return "; ".join(f"{name} is {own.get(name)}, not {theirs.get(name)}" for name in differing[:5])


def _flatten(value: Any, name: str = "") -> dict[str, Any]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value, 1))
    if not isinstance(value, dict):
        return {name.strip(): value}
    return {path: leaf for key, inner in value.items() for path, leaf in _flatten(inner, f"{name} {key}").items()}
