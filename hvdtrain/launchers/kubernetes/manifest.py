"""Writes an MPIJob and submits it with kubectl. All its pods are alike, and the launcher pod is the first host."""

import hashlib
import io
import math
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from hvdtrain.errors import InputError

GPU = "nvidia.com/gpu"
_GPU_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
TABLE_FOLDER = PurePosixPath("/etc/hvdtrain")
MAX_TABLE_BYTES = 200_000  # a pod's annotations hold 256 KiB in all
MAX_NAME_LENGTH = 48  # NAME-worker-N and the launcher's pod names must fit in 63 characters
OPERATOR_NEEDED = "The cluster needs Kubeflow's MPI Operator, version 0.5 or later."
_TABLE_ANNOTATION = "hvdtrain/table"
_SECONDS_TO_LEAVE = 30  # extra time after --grace, for the launcher to end the ranks and report that
# Istio's proxy would intercept traffic between the ranks, and outlive the launcher. This is set as both a label and an
# annotation, because older Istio versions read only the annotation.
_NO_SIDECAR = {"sidecar.istio.io/inject": "false"}
# Matches the resource names that device plugins give RDMA adapters. RDMA locks memory, which a container may do only
# with IPC_LOCK.
_RDMA_ADAPTER = re.compile(r"(?i)rdma|roce|infiniband|mlnx|mellanox|hostdev|sriov|/efa$|/ib")
# kubectl reads YAML 1.1, in which unquoted `on`, `no` and `1:30` are not strings.
_PLAIN_TEXT = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)(--|/)?[A-Za-z][\w./=-]*", re.ASCII)


@dataclass(frozen=True)
class Mount:
    source: Mapping[str, Any]  # a Kubernetes volume without its name
    path: PurePosixPath
    read_only: bool = False


@dataclass(frozen=True)
class Pod:
    image: str
    gpus: int
    shared_memory_gb: int
    mounts: Sequence[Mount]
    variables: Mapping[str, str]
    secrets: Sequence[str]  # each key of these secrets becomes an environment variable
    resources: Mapping[str, str]
    requests: Mapping[str, str]  # defaults for the resources that `resources` does not name
    node_selector: Mapping[str, str]
    tolerations: Sequence[Mapping[str, str]]
    labels: Mapping[str, str]  # the job has them too
    service_account: str | None
    grace: float
    table: tuple[str, str] | None  # the name and text of a file for TABLE_FOLDER


@dataclass(frozen=True)
class MpiJob:
    name: str
    namespace: str | None
    nodes: int
    ranks_per_node: int
    restarts: int
    host_wait: float
    pod: Pod
    launch_flags: Sequence[str]

    def to_yaml(self) -> str:
        yaml = YAML()
        text = io.StringIO()
        yaml.width = 2**20
        yaml.dump(_as_text_for_kubectl(self._manifest()), text)
        return text.getvalue()

    def _manifest(self) -> dict[str, Any]:
        launcher = ["hvdtrain.launchers.kubernetes.launcher_pod", f"--host_wait={self.host_wait:g}", "launch"]
        # With OnFailure, Kubernetes would delete the launcher's last pod, whose log says why the job failed.
        replicas = {"Launcher": _replicas(1, "Never", self.pod, [*launcher, *self.launch_flags])}
        if self.nodes > 1:
            replicas["Worker"] = _replicas(self.nodes - 1, "OnFailure", self.pod, ["hvdtrain.launchers.sshd"])
        return {
            "apiVersion": "kubeflow.org/v2beta1",
            "kind": "MPIJob",
            "metadata": _given(name=self.name, namespace=self.namespace, labels=self.pod.labels),
            "spec": {
                "slotsPerWorker": self.ranks_per_node,
                "runLauncherAsWorker": True,
                # Otherwise a job that is waiting for nodes would hold the launcher's GPUs and use up its restarts.
                "launcherCreationPolicy": "WaitForWorkersReady",
                # By default, the workers would keep their GPUs after the job.
                "runPolicy": {"cleanPodPolicy": "Running", "backoffLimit": self.restarts},
                "mpiReplicaSpecs": replicas,
            },
        }


def name_for(log_dir: str) -> str:
    """Returns a job name derived from the run folder, so that Kubernetes rejects a second job for the same folder."""
    words = "-".join(re.findall(r"[a-z0-9]+", PurePosixPath(log_dir).name.lower()))[:30].rstrip("-")
    digest = hashlib.sha256(log_dir.encode(errors="replace")).hexdigest()[:6]
    return "-".join(filter(None, ["hvdtrain", words, digest]))


def submit(job: MpiJob) -> None:
    try:
        result = subprocess.run(["kubectl", "create", "-f", "-"], input=job.to_yaml().encode(), capture_output=True)
    except FileNotFoundError as error:
        raise InputError("there is no kubectl on PATH. Install it, or add --script FILE.") from error
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()
        advice = "--dry_run shows the manifest."
        if "AlreadyExists" in reason:
            advice = f"Once that job has ended, `{kubectl(job, 'delete mpijob')}` makes way for this one."
        elif "no matches for kind" in reason or "unknown field" in reason:
            advice = OPERATOR_NEEDED
        raise InputError(f"kubectl did not create the job: {reason}\n{advice}")


def kubectl(job: MpiJob, verb: str, name: str = "{}") -> str:
    """Returns a kubectl command for the user to type."""
    return f"kubectl {f'-n {job.namespace} ' if job.namespace else ''}{verb} {name.format(job.name)}"


def _replicas(count: int, restart_policy: str, pod: Pod, module_and_flags: Sequence[str]) -> dict[str, Any]:
    shared_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{pod.shared_memory_gb}Gi"}}
    mounts = [Mount(shared_memory, PurePosixPath("/dev/shm")), *pod.mounts]
    if pod.table:  # the table goes in an annotation, so that the job is a single Kubernetes object
        item = {"path": pod.table[0], "fieldRef": {"fieldPath": f"metadata.annotations['{_TABLE_ANNOTATION}']"}}
        mounts.append(Mount({"downwardAPI": {"items": [item]}}, TABLE_FOLDER, read_only=True))
    # A claim that is mounted twice must be declared as one volume, or the pod never starts.
    sources = [mount.source for mount in mounts]
    volumes = {f"volume-{sources.index(source)}": source for source in sources}
    limits = {**_given(**{GPU: pod.gpus}), **pod.resources}
    requests = {name: amount for name, amount in pod.requests.items() if name not in limits}
    requests |= _given(cpu=limits.pop("cpu", None))  # a limit would throttle the input workers
    capabilities = ["SYS_CHROOT"]  # sshd needs it, and CRI-O leaves it out
    capabilities += ["IPC_LOCK"] if any(map(_RDMA_ADAPTER.search, limits)) else []
    container = _given(
        name="hvdtrain",
        image=pod.image,
        command=["python", "-m", *map(_unexpanded, module_and_flags)],
        env=[{"name": name, "value": _unexpanded(value)} for name, value in pod.variables.items()],
        envFrom=[{"secretRef": {"name": name}} for name in pod.secrets],
        resources=_given(limits=limits, requests=requests),
        volumeMounts=[
            _given(name=f"volume-{sources.index(mount.source)}", mountPath=str(mount.path), readOnly=mount.read_only)
            for mount in mounts
        ],
        securityContext={"capabilities": {"add": capabilities}},
        terminationMessagePolicy="FallbackToLogsOnError",
    )
    spec = _given(
        containers=[container],
        volumes=[{"name": name, **source} for name, source in volumes.items()],
        terminationGracePeriodSeconds=math.ceil(pod.grace) + _SECONDS_TO_LEAVE,
        serviceAccountName=pod.service_account,
        nodeSelector=pod.node_selector,
        tolerations=[*([_GPU_TOLERATION] if pod.gpus else []), *pod.tolerations],
    )
    annotations = _NO_SIDECAR | ({_TABLE_ANNOTATION: pod.table[1]} if pod.table else {})
    metadata = {"labels": {**_NO_SIDECAR, **pod.labels}, "annotations": annotations}
    return {"replicas": count, "restartPolicy": restart_policy, "template": {"metadata": metadata, "spec": spec}}


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _unexpanded(text: str) -> str:
    """Escapes `$`, because in commands and variables Kubernetes expands $(NAME) and turns $$ into $."""
    return text.replace("$", "$$")


def _as_text_for_kubectl(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_as_text_for_kubectl(key): _as_text_for_kubectl(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text_for_kubectl(item) for item in value]
    return DoubleQuotedScalarString(value) if isinstance(value, str) and not _PLAIN_TEXT.fullmatch(value) else value
