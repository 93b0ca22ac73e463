"""Batch scripts for Slurm, and job steps inside an allocation."""

import os
import re
import shlex
import string
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.install.mpi import find_mpi
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.hosts import HostList
from hvdtrain.launchers.remote import Login, Ssh, with_variables
from hvdtrain.locations import launch_dir
from hvdtrain.runs.mirrored_folder import folder_to_work_in

_CORES_PER_GPU = 8  # the cores per GPU on an AWS p3, which is enough to decode images for a V100
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # step IDs from here up belong to the batch script and salloc's shell
_SINFO_SECONDS = 10
# A step inherits these from its job, and one task would then get only one task's share of its node.
_SHARES = ("CPUS_PER_TASK", "GPUS", "GPUS_PER_TASK", "NTASKS_PER_GPU", "NTASKS_PER_NODE", "TRES_PER_TASK")


class _Template(string.Template):
    delimiter = "@@"  # the shell script itself uses $


@dataclass(frozen=True)
class Request:
    ranks: int
    gpus: bool
    grace: float
    nodes: int | None = None
    time: str | None = None
    partition: str | None = None
    options: Sequence[str] = ()
    outlives_nodes: bool = False  # if so, the program is `hvdtrain launch`, which runs srun itself


class Srun(Ssh):
    """Starts a process on a node of this allocation, as a step of its own, so that it fails alone."""

    def login(self, host: str, words: Sequence[str], exports: Sequence[str] = ()) -> Login:
        step = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--whole", "--overlap", "--immediate=30", "--quiet"]
        unset = [f"--unset=SLURM_{name}" for name in _SHARES]
        return Login(["env", *unset, "srun", *step, "--mpi=none", "--cpu-bind=none", *words], b"")

    def real_name(self, host: str) -> str:
        found = re.search(r"NodeAddr=(\S+)", _ask("scontrol", "show", "node", host))
        return found[1] if found else host


def allocated_hosts() -> HostList:
    """Returns the nodes that this job still has."""
    nodes = _ask("squeue", "--noheader", "--format=%N", f"--jobs={os.environ['SLURM_JOB_ID']}").strip()
    return dict.fromkeys(_ask("scontrol", "show", "hostnames", nodes).split())


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise InputError(f"Slurm did not answer: {error}") from error


def in_allocation() -> bool:
    """Returns True in a batch script or under salloc.

    Returns False inside a job step, where this process already has the step's resources.
    """
    step = os.environ.get("SLURM_STEP_ID", "")
    return "SLURM_JOB_ID" in os.environ and not (step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP)


def allocated_ranks() -> int:
    """Returns the number of tasks that the job requested, or else its GPU count, or else its node count.

    Slurm may not set SLURM_NTASKS for a job that requests nodes or GPUs. SLURM_TASKS_PER_NODE is no substitute, because
    it may count cores if no tasks were requested.
    """
    nodes = _number("SLURM_JOB_NUM_NODES") or 1
    gpus = _number("SLURM_GPUS") or nodes * (_number("SLURM_GPUS_PER_NODE") or _number("SLURM_GPUS_ON_NODE"))
    tasks = (
        _number("SLURM_NTASKS") or nodes * _number("SLURM_NTASKS_PER_NODE") or gpus * _number("SLURM_NTASKS_PER_GPU")
    )
    return tasks or gpus or nodes


def srun_command(transport: Transport, ranks: int, program: Sequence[str]) -> list[str]:
    # Slurm 22.05 does not pass --cpus-per-task on to srun.
    cores = [f"--cpus-per-task={count}"] if (count := _number("SLURM_CPUS_PER_TASK")) else []
    gpus = any(name.startswith("SLURM_GPUS") for name in os.environ)
    return with_variables(transport.step_variables(), [*_srun(gpus), f"--ntasks={ranks}", *cores, *program])


def cluster_has_gpus(partition: str | None) -> bool:
    """Returns whether the cluster has GPUs.

    If Slurm cannot be queried, the answer is True, because the script may be meant for another machine.
    """
    command = ["sinfo", "--noheader", "--format=%G", *([f"--partition={partition}"] if partition else [])]
    try:
        resources = subprocess.run(command, capture_output=True, text=True, timeout=_SINFO_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return True
    return "gpu" in resources or not resources.strip()


def batch_script(
    request: Request,
    variables: dict[str, str],
    program: Sequence[str],
    clear_once: Sequence[str],
    restarts: int,
    log_dir: Path,
) -> str:
    srun = shlex.join(_srun(request.gpus)) + ' --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}"'
    return _Template((launch_dir() / "job.sbatch").read_text()).substitute(
        directives="\n".join(f"#SBATCH {_quote_directive(option)}" for option in _directives(request)),
        folder=shlex.quote(str(Path.cwd())),
        exports="\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        srun="" if request.outlives_nodes else srun,
        program=shlex.join(program),
        clear_once=" ".join(f'{shlex.quote(flag)}-"$SLURM_JOB_ID"' for flag in clear_once),
        restarts=restarts,
        obeyed_stop_file=shlex.quote(str(folder_to_work_in(log_dir).obeyed_stop_file)),
    )


def submit(script: str) -> str:
    """Submits the script, and returns the job ID."""
    try:
        result = subprocess.run(["sbatch", "--parsable"], input=os.fsencode(script), capture_output=True)
    except FileNotFoundError as error:
        raise InputError("there is no sbatch on PATH. Run this on a login node, or add --script FILE.") from error
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()
        raise InputError(
            f"Slurm refused the job: {reason}\n--dry_run shows the script; --sbatch overrides its options."
        )
    return result.stdout.decode().strip().partition(";")[0]


def limit_seconds(time: str) -> int:
    """Converts a Slurm time (M, M:S, H:M:S, D-H, D-H:M or D-H:M:S) to seconds. Zero means no limit."""
    if not (match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time)):
        raise InputError(f"--time {time}: is not one of Slurm's forms, such as 90 (minutes), 4:00:00 or 2-0 (days).")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _directives(request: Request) -> list[str]:
    limit = limit_seconds(request.time) if request.time else 0
    # The warning signal comes at most a quarter of the limit before the end. A job that got the signal as soon as it
    # started would be requeued for ever.
    warning = int(min(request.grace, limit / 4 if limit else request.grace, 65535))
    options = ["--job-name=hvdtrain", f"--ntasks={request.ranks}"]
    options += ["--gpus-per-task=1", f"--cpus-per-task={_CORES_PER_GPU}"] if request.gpus else []
    options += ["--no-kill"] if request.outlives_nodes else []
    given = {"nodes": request.nodes, "time": request.time, "partition": request.partition}
    options += [f"--{name}={value}" for name, value in given.items() if value]
    options += [f"--signal=USR1@{warning}", "--requeue", "--output=hvdtrain-%j.out", "--open-mode=append"]
    return [*options, *(option if option.startswith("-") else f"--{option}" for option in request.options)]


def _quote_directive(option: str) -> str:
    """Quotes an option for an #SBATCH line.

    sbatch parses these lines itself, and understands quotes and backslashes.
    """
    if not option.isprintable():
        raise InputError(f"{option!r}: an sbatch option must be one line of text.")
    name, equals, value = option.partition("=")
    if re.search(r"""[\s#"'\\]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return name + equals + value


def _srun(gpus: bool) -> list[str]:
    mpi = find_mpi()
    plugin = os.environ.get("SLURM_MPI_TYPE") or ("pmi2" if mpi and mpi.kind == "mpich" else "pmix")
    # NCCL uses direct GPU-to-GPU transfers only between GPUs that a task can see.
    return [
        "srun",
        f"--mpi={plugin}",
        "--kill-on-bad-exit=1",
        "--cpu-bind=none",
        *(["--gpu-bind=none"] if gpus else []),
    ]


def _number(variable: str) -> int:
    """Returns the count in a Slurm variable, or 0 if it has none. `a100:4` gives 4, and `a100:4,v100:2` the sum."""
    counts = [entry.rpartition(":")[2] for entry in os.environ.get(variable, "").split(",")]
    return sum(int(count) for count in counts if count.isdecimal())
