"""Check the installation by running a real allreduce on the given hosts, and explain how to fix any problems.

The exit code is 0 if a job can run on those hosts, and 1 if not.
"""

import argparse
from dataclasses import asdict, dataclass
from typing import Any

from hvdtrain.cli import flags, where
from hvdtrain.cli.output import print_json, print_table
from hvdtrain.errors import EXIT_DONE, EXIT_FAILED, HvdtrainError
from hvdtrain.flags import OneOf, at_least, bare_switch, flag_group
from hvdtrain.launchers import checkup, slurm
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.hosts import HostList, assign_ranks, describe, rank_count
from hvdtrain.launchers.remote import python_module
from hvdtrain.launchers.survey import Facts
from hvdtrain.terminal import say

_flag = flag_group(None)


@dataclass(frozen=True)
class DoctorOptions(where.WhereOptions, flags.JsonOption):
    device: str = _flag("auto", OneOf("auto", "cpu", "gpu"), None, "the device that the ranks use, as in training")
    gpu_check: bool = _flag(
        False,
        bare_switch,
        None,
        "also train a ResNet and a ViT in fp16 on all ranks, compare gradients with the CPU's, and print the speed",
    )
    timeout: float | None = _flag(
        None, at_least(1.0), "SECONDS", "how long the ranks may take (default: 300, or 900 with --gpu_check)"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, DoctorOptions)


def run(typed: argparse.Namespace) -> int:
    args = flags.options_from(typed, DoctorOptions)
    transport = where.transport(args)
    listed = where.list_hosts(args)
    answers = where.surveyor(transport)(listed)
    facts = {name: answer for name, answer in answers.items() if isinstance(answer, Facts)}
    problems = list(checkup.host_problems(answers))
    warnings = list(checkup.host_warnings(facts))
    report: dict[str, Any] = {"ranks": [], "allreduce": None, "nccl_transport": None, "nccl_warning": None}
    if not problems:
        try:
            seconds = args.timeout or (900 if args.gpu_check else 300)
            report = checkup.run_ranks(_command(args, transport, listed, facts), seconds)
        except HvdtrainError as error:
            problems.append(str(error))
    problems += checkup.rank_problems(report)
    problems += [problem for trial in report.get("training", []) for problem in checkup.training_problems(trial)]
    warnings += checkup.rank_warnings(report)
    if args.json:
        hosts = {name: asdict(host) for name, host in facts.items()}
        print_json({"ok": not problems, "hosts": hosts, **report, "problems": problems, "warnings": warnings})
    else:
        _print(facts, report, problems, warnings)
    return EXIT_FAILED if problems else EXIT_DONE


def _command(args: DoctorOptions, transport: Transport, listed: HostList, facts: dict[str, Facts]) -> list[str]:
    device = "gpu" if args.gpu_check and args.device == "auto" else args.device
    program = python_module("hvdtrain.training.diagnosis", device, *(["train"] if args.gpu_check else []))
    if where.uses_srun(args):
        return slurm.srun_command(transport, args.np or slurm.allocated_ranks(), program)
    gpus = {} if args.device == "cpu" else {name: host.gpus for name, host in facts.items()}
    hosts = assign_ranks(listed, gpus, args.np)
    if args.np is None and rank_count(hosts) == 1 and not any(gpus.values()):
        hosts = assign_ranks(listed, gpus, ranks=2)  # an allreduce needs at least two ranks to test anything
    say(f"Trying {describe(hosts)}")
    return transport.command(hosts, program)


def _print(facts: dict[str, Facts], report: dict[str, Any], problems: list[str], warnings: list[str]) -> None:
    if facts:
        columns = [
            {**host.versions, "GPUs": host.gpus, "cores": host.cores, "/dev/shm": f"{host.shared_memory >> 20:,} MiB"}
            for host in facts.values()
        ]
        print_table(["host", *facts], [[name, *(column.get(name, "") for column in columns)] for name in columns[0]])
        print()
    if report["ranks"]:
        rows = [[rank["rank"], rank["host"], rank["device"], rank["cores"], rank["nccl"]] for rank in report["ranks"]]
        print_table(["rank", "host", "device", "cores", "NCCL"], rows)
        print()
    if report["nccl_transport"]:
        print(f"NCCL: {report['nccl_transport']}")
    if speed := report["allreduce"]:
        print(
            f"Allreduce: {speed['bytes_per_second'] / 1e6:,.0f} MB/s, latency {speed['latency_seconds'] * 1e3:.1f} ms"
        )
    for trial in report.get("training", []):
        errors = [rank["gradient_error"] for rank in trial["ranks"]]
        print(
            f"{trial['model']} at {trial['image_size']} px, in batches of {trial['batch_size']}: "
            f"{trial['images_per_second']:,.0f} images a second; "
            + (
                "a gradient is not finite"
                if None in errors
                else f"gradients within {max(errors):.1%} of the CPU's fp32"
            )
        )
    for kind, messages in [("Warning", warnings), ("Problem", problems)]:
        for message in messages:
            print(f"{kind}: {message}")
    print("Not ready to train." if problems else "Ready to train.")
