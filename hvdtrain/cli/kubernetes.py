"""Builds the MPIJob for `launch --kubernetes` from the command's flags."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from hvdtrain.cli.launch_options import SHARED_MEMORY_GB, LaunchOptions, recovery_flags
from hvdtrain.errors import InputError
from hvdtrain.launchers.kubernetes import manifest
from hvdtrain.launchers.kubernetes.manifest import Mount, MpiJob, Pod
from hvdtrain.locations import user_path
from hvdtrain.runs.options import TrainOptions
from hvdtrain.text_files import read_text

_GPUS_PER_NODE = 8
_RESTARTS = 3
# Default resource requests. A node that runs low on resources first evicts the pods that use more than they requested.
# These amounts fit on a cloud provider's smallest GPU node.
_MEMORY_GB_A_GPU_RANK = 8
_MEMORY_GB_A_CPU_RANK = 2
_DISK_GB = 10
_OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_LABEL_VALUE = r"(?:[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?"
_LABEL_KEY = rf"(?:[a-z0-9.-]{{1,253}}/)?(?=[A-Za-z0-9]){_LABEL_VALUE}"
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_QUANTITY = re.compile(r"[0-9]+(\.[0-9]+)?(m|[kMGTPE]|[KMGTPE]i)?")


def rank_count(args: LaunchOptions, options: TrainOptions) -> int:
    nodes: int = args.nodes or 1
    if args.np and args.np % nodes:
        raise InputError(f"-np {args.np} cannot be shared evenly by --nodes {nodes}, and a job's pods are all alike.")
    return args.np or nodes * (1 if options.device == "cpu" else _GPUS_PER_NODE)


def describe_job(args: LaunchOptions, options: TrainOptions, flags: Sequence[str], log_dir: str) -> MpiJob:
    """Returns the MPIJob to submit. `flags` are the training flags."""
    if not (args.image or "").strip():
        raise InputError("--kubernetes needs --image: hvdtrain's image, in a registry that the cluster can pull from.")
    nodes = args.nodes or 1
    ranks_per_node = rank_count(args, options) // nodes
    pod = _pod(args, options, ranks_per_node)
    words = [f"--grace={args.grace:g}", *(["--gloo"] if args.gloo else []), *(["--mpi"] if args.mpi else [])]
    words += [f"--network_interface={args.network_interface}"] if args.network_interface else []
    words = recovery_flags(args) if args.min_np else words
    words += ["--", *flags]
    words += [f"--strategy={manifest.TABLE_FOLDER / pod.table[0]}"] if pod.table else []
    # A pod without a GPU driver must fail instead of training on the CPUs of a GPU machine.
    words += ["--device=gpu"] if options.device == "auto" else []
    name = _job_name(args.name) if args.name else manifest.name_for(log_dir)
    namespace = args.namespace and _object_name("--namespace", args.namespace)
    restarts = _RESTARTS if args.restarts is None else args.restarts
    if (args.min_np or 0) > nodes * ranks_per_node:
        raise InputError(f"--min_np {args.min_np} is more than the job's {nodes * ranks_per_node} ranks.")
    return MpiJob(name, namespace, nodes, ranks_per_node, restarts, args.host_wait, pod, words)


def loss_of_run_folder(job: MpiJob, log_dir: str) -> str | None:
    """Returns a message if the run folder would be lost when the pod ends, and otherwise None."""
    folder = PurePosixPath(posixpath.normpath(log_dir))
    around = [mount for mount in job.pod.mounts if folder.is_relative_to(mount.path)]
    if "://" in log_dir or (around and not max(around, key=lambda mount: mount.path).read_only):
        return None
    return (
        f"--log_dir {log_dir} is on no writable volume, so the run would be lost with its pod. "
        "Give a bucket, or a folder under a --volume."
    )


def _pod(args: LaunchOptions, options: TrainOptions, ranks: int) -> Pod:
    gpus = 0 if options.device == "cpu" else 1 if options.share_gpu else ranks
    memory_gb = max(gpus * _MEMORY_GB_A_GPU_RANK, ranks * _MEMORY_GB_A_CPU_RANK)
    secret_folders = [_secret_folder(entry) for entry in args.secret if ":" in entry]
    mounts = [*map(_volume, args.volume), *secret_folders]
    paths = [PurePosixPath("/dev/shm"), manifest.TABLE_FOLDER, *(mount.path for mount in mounts)]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise InputError(f"{twice[0]} would be mounted twice. Give each --volume and --secret a folder of its own.")
    if unset := [entry for entry in args.export if "=" not in entry]:
        raise InputError(
            f"-x {unset[0]} would write its value into the job, for all to read. "
            f"Put it in a secret and give --secret NAME, or write -x {unset[0]}=VALUE."
        )
    return Pod(
        image=(args.image or "").strip(),
        gpus=gpus,
        shared_memory_gb=args.shm_gb or SHARED_MEMORY_GB,
        mounts=mounts,
        variables=_pairs("-x", args.export),
        secrets=[_object_name("--secret", entry) for entry in args.secret if ":" not in entry],
        resources=_resources(args.resource),
        requests={"memory": f"{memory_gb}Gi", "ephemeral-storage": f"{_DISK_GB}Gi"},
        node_selector=_pairs("--node_selector", args.node_selector),
        tolerations=[_toleration(entry) for entry in args.toleration],
        labels=_labels(args.label),
        service_account=args.service_account and _object_name("--service_account", args.service_account),
        grace=args.grace,
        table=_own_table(user_path(options.strategy)),
    )


def _own_table(path: Path) -> tuple[str, str] | None:
    return (path.name, read_text(path, manifest.MAX_TABLE_BYTES)) if path.is_file() else None


def _volume(entry: str) -> Mount:
    if not (match := re.fullmatch(r"([^:]+):(/[^:]+)(?::(ro|rw))?", entry)):
        raise InputError(f"--volume {entry}: write CLAIM:/PATH or /FOLDER/OF/THE/NODE:/PATH, and :ro for read-only.")
    source = match[1]
    path = PurePosixPath(posixpath.normpath(match[2]))
    read_only = match[3] == "ro"
    if source.startswith("/"):
        return Mount({"hostPath": {"path": source, "type": "Directory"}}, path, read_only)
    return Mount({"persistentVolumeClaim": {"claimName": _object_name("--volume", source)}}, path, read_only)


def _secret_folder(entry: str) -> Mount:
    name, _, path = entry.partition(":")
    if not re.fullmatch(r"/[^:]+", path):
        raise InputError(f"--secret {entry}: write NAME for variables, or NAME:/PATH for files.")
    return Mount({"secret": {"secretName": _object_name("--secret", name)}}, PurePosixPath(path), read_only=True)


def _toleration(entry: str) -> dict[str, str]:
    if not (match := re.fullmatch(rf"({_LABEL_KEY})(?:=({_LABEL_VALUE}))?(?::({'|'.join(_EFFECTS)}))?", entry)):
        raise InputError(f"--toleration {entry}: write KEY or KEY=VALUE, then perhaps one of :{', :'.join(_EFFECTS)}.")
    key, value, effect = match.groups()
    fields = {"key": key, "operator": "Exists" if value is None else "Equal", "value": value, "effect": effect}
    return {name: it for name, it in fields.items() if it}


def _labels(entries: Sequence[str]) -> dict[str, str]:
    if bad := [entry for entry in entries if not re.fullmatch(f"{_LABEL_KEY}={_LABEL_VALUE}", entry)]:
        raise InputError(f"--label {bad[0]}: write NAME=VALUE, each of at most 63 letters, digits, -, _ and dots.")
    return _pairs("--label", entries)


def _resources(entries: Sequence[str]) -> dict[str, str]:
    resources = _pairs("--resource", entries)
    for name, amount in resources.items():
        if not _QUANTITY.fullmatch(amount):
            raise InputError(f"--resource {name}={amount}: is not an amount as Kubernetes writes it, like 32 or 900Gi.")
    return resources


def _pairs(flag: str, entries: Sequence[str]) -> dict[str, str]:
    if bad := [entry for entry in entries if not re.match(r"[\w./-]+=", entry, re.ASCII)]:
        raise InputError(f"{flag} {bad[0]}: write NAME=VALUE.")
    return dict(entry.split("=", 1) for entry in entries)


def _object_name(flag: str, name: str) -> str:
    """Returns `name` if it is a valid Kubernetes object name, and raises otherwise.

    The API server accepts an MPIJob that refers to an invalid name, but the job's pods then never appear.
    """
    if not _OBJECT_NAME.fullmatch(name):
        raise InputError(f"{flag} {name}: a name in Kubernetes has only small letters, digits, - and dots.")
    return name


def _job_name(name: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) or len(name) > manifest.MAX_NAME_LENGTH:
        raise InputError(
            f"--name {name}: must start with a letter, and have at most {manifest.MAX_NAME_LENGTH} small letters, "
            "digits and hyphens."
        )
    return name
