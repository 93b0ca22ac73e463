"""The flags of `hvdtrain launch`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.cli.where import WhereOptions
from hvdtrain.flags import at_least, bare_switch, flag_group, texts

SHARED_MEMORY_GB = 8

_main = flag_group(None)
_failures = flag_group("failures and lost hosts")
_slurm = flag_group("Slurm")
_kubernetes = flag_group("Kubernetes (also --nodes and --script)")


@dataclass(frozen=True)
class KubernetesOptions:
    kubernetes: bool = _kubernetes(False, bare_switch, None, "submit a Kubeflow MPIJob")
    image: str | None = _kubernetes(
        None, str, "IMAGE", "hvdtrain's image, in a registry that the cluster can pull from"
    )
    name: str | None = _kubernetes(None, str, "NAME", "the job's name (default: derived from --log_dir)")
    namespace: str | None = _kubernetes(None, str, "NAME", "the job's namespace (default: kubectl's)")
    service_account: str | None = _kubernetes(
        None, str, "NAME", "the service account that gives the pods their cloud identity and pulls the image"
    )
    volume: Sequence[str] = _kubernetes(
        (),
        texts,
        "CLAIM:PATH[:ro]",
        "mount a persistent volume claim, or a folder on each node if CLAIM is an absolute path",
    )
    secret: Sequence[str] = _kubernetes(
        (), texts, "NAME[:PATH]", "expose a secret's keys as environment variables, or as files in PATH"
    )
    resource: Sequence[str] = _kubernetes(
        (), texts, "NAME=AMOUNT", "request a resource for each pod, as in memory=900Gi or vpc.amazonaws.com/efa=32"
    )
    node_selector: Sequence[str] = _kubernetes((), texts, "LABEL=VALUE", "use only nodes with this label")
    toleration: Sequence[str] = _kubernetes(
        (), texts, "KEY[=VALUE][:EFFECT]", "let the pods run on nodes with this taint, such as a spot pool's"
    )
    label: Sequence[str] = _kubernetes((), texts, "NAME=VALUE", "label the job and its pods, as for a queue")
    shm_gb: int | None = _kubernetes(None, at_least(1), "GB", f"the size of /dev/shm (default: {SHARED_MEMORY_GB})")


@dataclass(frozen=True)
class LaunchOptions(KubernetesOptions, WhereOptions):
    flags: Sequence[str] = ()  # the training flags, which follow `--`

    dry_run: bool = _main(False, bare_switch, None, "print the command, script or manifest without contacting any host")
    grace: float = _main(
        300, at_least(1.0), "SECONDS", "how long the ranks may take to save and stop (default: {default})"
    )
    sagemaker: bool = _main(False, bare_switch, None, "read the job's configuration from SageMaker's files in /opt/ml")

    restarts: int | None = _failures(
        None, at_least(0), "N", "how many times to restart a failed job (default: 0; 3 with --min_np or --kubernetes)"
    )
    min_np: int | None = _failures(
        None, at_least(1), "N", "go on when ranks fail, leave or join, as long as there are at least N"
    )
    host_poll: float = _failures(
        30, at_least(0.1), "SECONDS", "how often to check for added or lost hosts (default: {default})"
    )
    host_wait: float = _failures(
        600, at_least(0.0), "SECONDS", "how long a restart waits for hosts (default: {default})"
    )

    slurm: bool = _slurm(False, bare_switch, None, "submit a batch job")
    script: Path | None = _slurm(None, Path, "FILE", "write the script or manifest to FILE instead of submitting it")
    nodes: int | None = _slurm(
        None, at_least(1), "N", "the number of nodes (default: Slurm's choice; on Kubernetes, 1)"
    )
    time: str | None = _slurm(
        None, str, "LIMIT", "the job's time limit; the run saves and is requeued before it expires"
    )
    partition: str | None = _slurm(None, str, "NAME", "the partition (default: the cluster's)")
    sbatch: Sequence[str] = _slurm((), texts, "OPTION=VALUE", "pass an option to sbatch, as in account=vision")


def recovery_flags(args: LaunchOptions) -> list[str]:
    """Returns the flags for the `launch` that a scheduler will run in a job with --min_np."""
    names = ("np", "min_np", "restarts", "grace", "host_poll", "host_wait", "network_interface")
    return [f"--{name}={value}" for name in names if (value := getattr(args, name)) is not None]
