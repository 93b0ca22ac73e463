"""Runs the allreduce of `hvdtrain doctor`, and finds problems in what the hosts and ranks report."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hvdtrain.errors import HvdtrainError
from hvdtrain.launchers.processes import Orders, Process, no_leftovers, wait_for
from hvdtrain.launchers.relay import Relay
from hvdtrain.launchers.survey import MISSING, Facts, Refusal

# Below this speed, sending ResNet-50's 51 MB of fp16 gradients takes longer than a training step on a V100.
_SLOW_BYTES_PER_SECOND = 200e6
# Rounding to fp16 flips some ReLUs, which changes a gradient by several percent. A faulty kernel changes it completely.
_LARGEST_GRADIENT_ERROR = 0.3


def run_ranks(command: Sequence[str], seconds: float) -> dict[str, Any]:
    """Runs the ranks, and returns the report that `hvdtrain.training.diagnosis` prints."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryFile() as output:
        with Relay() as errors, no_leftovers():
            ranks = Process(command, stdout=output.fileno(), stderr=errors.pipe)
            code = wait_for([ranks], Orders(), also_abort=lambda: time.monotonic() > deadline)
        output.seek(0)
        reports = [line for line in output if line.startswith(b'{"ranks"')]
    if code == 0 and reports:
        return dict(json.loads(reports[0]))
    if code is None:
        raise HvdtrainError(
            f"the ranks did not finish in {seconds:g} s. Open all TCP ports between the hosts, "
            "and name the network that joins them with --network_interface."
        )
    raise HvdtrainError(
        errors.first_error
        or f"the ranks ended with status {code}; their messages are above. If Horovod or MPI did not load, "
        "run `hvdtrain setup` on each host. If the ranks could not connect, give --network_interface."
    )


def host_problems(answers: Mapping[str, Facts | Refusal]) -> Iterator[str]:
    """Yields the host problems that would prevent a job from starting."""
    facts = {name: answer for name, answer in answers.items() if isinstance(answer, Facts)}
    for name, answer in answers.items():
        if isinstance(answer, Refusal):
            yield f"{name}: {answer.reason}"
        elif answer.versions["horovod"] == MISSING:
            yield f"{name}: has no Horovod. Run `hvdtrain setup` there."
        elif differences := answer.differences(facts[first := next(iter(facts))]):
            yield f"{name}: differs from {first}: {differences}. Install the same on both."


def host_warnings(facts: Mapping[str, Facts]) -> Iterator[str]:
    for name, host in facts.items():
        if problem := host.shared_memory_problem():
            yield f"{name}: {problem}"
    if len({host.gpus for host in facts.values()}) > 1:
        counts = ", ".join(f"{name} has {host.gpus}" for name, host in facts.items())
        yield f"the hosts' GPU counts differ: {counts}. If they should not, check nvidia-smi and CUDA_VISIBLE_DEVICES."


def rank_problems(report: Mapping[str, Any]) -> Iterator[str]:
    if wrong := [str(rank["rank"]) for rank in report["ranks"] if not rank["sums_are_right"]]:
        yield f"the allreduce gave a wrong sum on rank {', '.join(wrong)}. Run `hvdtrain setup --rebuild` on each host."


def training_problems(trial: Mapping[str, Any]) -> Iterator[str]:
    """Yields the problems in one model's results from --gpu_check."""
    model = trial["model"]
    ranks = dict(enumerate(trial["ranks"]))

    def named(numbers: list[int]) -> str:
        return f"rank {', '.join(map(str, numbers))} on {_hosts_of([ranks[number] for number in numbers])}"

    errors = {number: rank["gradient_error"] for number, rank in ranks.items()}
    if wrong := [number for number, error in errors.items() if error is None or error > _LARGEST_GRADIENT_ERROR]:
        yield (
            f"{model}: the gradient of {ranks[wrong[0]]['worst_tensor']} is not the CPU's on {named(wrong)}. "
            "If other ranks pass, replace that GPU. If none does, suspect the driver or the CUDA libraries."
        )
    usual = statistics.mode(rank["weights_sha256"] for rank in ranks.values())
    if odd := [number for number, rank in ranks.items() if rank["weights_sha256"] != usual]:
        yield f"{model}: the weights of {named(odd)} differ from the others'. Suspect that GPU, or unlike hardware."
    if None in (trial["first_loss"], trial["last_loss"]) or trial["last_loss"] >= trial["first_loss"]:
        yield f"{model}: it did not learn: the loss went from {trial['first_loss']} to {trial['last_loss']}."


def rank_warnings(report: Mapping[str, Any]) -> Iterator[str]:
    ranks = report["ranks"]
    on_gpus = [rank for rank in ranks if rank["device"] != "CPU"]
    if hosts := _hosts_of([rank for rank in ranks if rank["cores"] == 1 < rank["machine_cores"]]):
        yield f"{hosts}: ranks are bound to one core. Drop taskset, or raise --cpuset-cpus or --cpus-per-task."
    if hosts := _hosts_of([rank for rank in on_gpus if not rank["nccl"]]):
        yield f"{hosts}: Horovod has no NCCL, so gradients pass through host memory. Run `hvdtrain setup --gpu` there."
    if len(devices := sorted({rank["device"] for rank in ranks})) > 1:
        yield f"the ranks' devices differ ({', '.join(devices)}), and the slowest sets the pace. Use hosts of one kind."
    if warning := report.get("nccl_warning"):
        yield warning
    if on_gpus and (speed := report["allreduce"]) and speed["bytes_per_second"] < _SLOW_BYTES_PER_SECOND:
        yield (
            f"the allreduce moves only {speed['bytes_per_second'] / 1e6:.0f} MB/s, so GPUs will wait for it. "
            "Name the fastest network with --network_interface."
        )


def _hosts_of(ranks: Sequence[Mapping[str, Any]]) -> str:
    return ", ".join(dict.fromkeys(rank["host"] for rank in ranks))
