"""Start and supervise the ranks: on this machine, on several hosts, under Slurm, on Kubernetes or on SageMaker.

  hvdtrain launch -- --data_dir DATA --log_dir RUN                a rank for each GPU of this machine
  hvdtrain launch -H a:8,b:8 -- --data_dir DATA --log_dir RUN     two hosts
  hvdtrain launch --slurm -np 16 --time 4:00:00 -- ...            a Slurm job that requeues itself
  hvdtrain launch --kubernetes --image I --nodes 2 -- ...         a Kubeflow MPIJob

TERM, INT and USR1 stop the job after a save (exit 75). QUIT (Ctrl-\\) kills the job at once.
"""

import argparse
import os
import secrets
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from hvdtrain.atomic import write_atomically
from hvdtrain.cli import kubernetes, where
from hvdtrain.cli.commands.train import parse_options
from hvdtrain.cli.flags import add_flags, options_from
from hvdtrain.cli.launch_options import KubernetesOptions, LaunchOptions, recovery_flags
from hvdtrain.cluster.environment import Placement, placement
from hvdtrain.errors import EXIT_DONE, EXIT_STOPPED, InputError
from hvdtrain.flags import flags_of
from hvdtrain.install.gpus import nvidia_gpu_count
from hvdtrain.launchers import sagemaker, slurm
from hvdtrain.launchers.commands import Transport, horovod_lacks_gloo
from hvdtrain.launchers.hosts import all_local, describe, is_local, rank_count
from hvdtrain.launchers.kubernetes import manifest
from hvdtrain.launchers.remote import python_module
from hvdtrain.launchers.roster import Roster
from hvdtrain.launchers.sagemaker_mirror import LEAST_CHECKPOINTS
from hvdtrain.launchers.supervisor import Job, Policy, exiting_on_stop_signals, supervise
from hvdtrain.runs import preflight
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.model_names import canonical_name
from hvdtrain.strategy.overrides import table_of
from hvdtrain.terminal import LOG_STYLE, say, wants_columns, warn

_RESTARTS_WITH_MIN_NP = 3
# For each scheduler, the flags that are valid only with a scheduler that lists them.
_SCHEDULERS = {
    "Slurm": ("script", "nodes", "time", "partition", "sbatch"),
    "Kubernetes": ("script", "nodes", *(name for name in flags_of(KubernetesOptions) if name != "kubernetes")),
    "SageMaker": (),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("flags", nargs="*", metavar="-- TRAIN_FLAGS", help="see `hvdtrain train --help`")
    parser.add_argument("--strategy", "--data_dir", "--log_dir", dest="misplaced", help=argparse.SUPPRESS)
    add_flags(parser, LaunchOptions)


def run(typed: argparse.Namespace) -> int:
    if typed.misplaced is not None:
        raise InputError("a training flag goes after `--`, as in `hvdtrain launch -np 2 -- --strategy demo`.")
    args = options_from(typed, LaunchOptions)
    _refuse_contradictions(args)
    with exiting_on_stop_signals():
        transport = where.transport(args)
        if args.sagemaker:
            return _run_on_sagemaker(args)
        if (place := placement()) and place.size > 1:
            return _become_rank(args, transport, place)
        options = parse_options(args.flags)
        canonical_name(table_of(options).model)  # report a bad table once, before the job waits in a queue
        if args.kubernetes:
            return _submit_to_kubernetes(args, options)
        if args.slurm and (args.script or not slurm.in_allocation()):
            return _submit(args, options, transport)
        return _start(args, options, transport)


def _start(args: LaunchOptions, options: TrainOptions, transport: Transport) -> int:
    began = time.monotonic()
    in_slurm = where.uses_srun(args)
    if in_slurm:
        args = replace(args, np=args.np or slurm.allocated_ranks())
    if args.min_np:
        if horovod_lacks_gloo():
            raise InputError("--min_np needs a Horovod with Gloo. Run `hvdtrain setup --rebuild` on each host.")
        transport = replace(
            transport, gloo=True, min_ranks=args.min_np, ssh=slurm.Srun() if in_slurm else transport.ssh
        )
    use_srun = in_slurm and not args.min_np
    list_hosts = slurm.allocated_hosts if in_slurm and args.min_np else lambda: where.list_hosts(args)
    survey = where.surveyor(transport, ["--strategy", options.strategy, *args.flags] if where.names_hosts(args) else [])
    use_gpus = options.device != "cpu" and not options.share_gpu
    roster = Roster(list_hosts, survey, args.np, args.min_np, use_gpus)
    hosts = roster.guess() if args.dry_run else roster.choose()
    log_dir = preflight.log_dir_of(options, rank_count(hosts))
    name = options.clear_once or secrets.token_hex(4)
    program = _program(args.flags, log_dir) + _clear_once(options, name)
    program += ["--replicate_checkpoints"] if args.min_np else []
    job = Job(program, transport, use_srun, began)
    if args.dry_run:
        assignments = [entry for entry in args.export if "=" in entry]
        print(shlex.join([*(["env", *assignments] if assignments else []), *job.command(hosts)]))
        return EXIT_DONE
    if is_local(hosts[0].name):  # only rank 0 has to see the run folder
        preflight.check(options, rank_count(hosts))
    if wants_columns(sys.stderr if options.json else sys.stdout):
        os.environ[LOG_STYLE] = "columns"  # the ranks cannot tell whether their output goes to a terminal
    say(f"Starting {f'{args.np} ranks with srun' if use_srun else describe(hosts)}")
    restarts = _RESTARTS_WITH_MIN_NP if args.restarts is None and args.min_np else args.restarts or 0
    code = supervise(job, hosts, roster, Policy(restarts, args.grace, args.host_poll, args.host_wait))
    if code == EXIT_STOPPED and options.clear_log and all_local(hosts) and not RunFolder(log_dir).was_cleared_for(name):
        say("Stopped before --clear_log had acted. The same command starts the run.")
    elif code == EXIT_STOPPED:
        say(f"Stopped. The same command{' without --clear_log' if options.clear_log else ''} resumes the run.")
    return code


def _submit(args: LaunchOptions, options: TrainOptions, transport: Transport) -> int:
    if args.np is None:
        raise InputError("--slurm needs -np: the number of GPUs to ask for, a task each.")
    gpus = options.device == "gpu" or (options.device != "cpu" and slurm.cluster_has_gpus(args.partition))
    request = slurm.Request(
        args.np, gpus, args.grace, args.nodes, args.time, args.partition, args.sbatch, bool(args.min_np)
    )
    variables = transport.step_variables()
    variables |= {entry.partition("=")[0]: entry.partition("=")[2] for entry in args.export if "=" in entry}
    log_dir = preflight.log_dir_of(options, args.np)
    # The script appends the Slurm job ID. That ID alone is not unique, because a rebuilt cluster may reuse it.
    clear_once = _clear_once(options, secrets.token_hex(4))
    program = _program(args.flags, log_dir)
    if args.min_np:
        program = python_module("hvdtrain", "launch", *recovery_flags(args), "--", *_with_log_dir(args.flags, log_dir))
    script = slurm.batch_script(
        request, variables, program, clear_once, 0 if args.min_np else args.restarts or 0, log_dir
    )
    if args.dry_run:
        print(script, end="")
    elif args.script:
        _write_script(args.script, script, "sbatch")
    else:
        for role, name in table_of(options).user_code():
            _require_module(role, name)
        preflight.check(options, args.np, check_data=False)  # a login node may not see the data
        job = slurm.submit(script)
        print(f"Submitted batch job {job}")
    return EXIT_DONE


def _require_module(role: str, name: str) -> None:
    """Raises if the ranks would not find the package of a `module:function` name. Nothing is imported."""
    package = name.partition(":")[0].partition(".")[0]
    folders = [str(Path.cwd()), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    is_module = package.isidentifier() and package != "__main__"
    if not (is_module and (PathFinder.find_spec(package, folders) or find_spec(package))):
        raise InputError(f"{role} {name}: there is no module {package!r} in the current folder or on PYTHONPATH.")


def _submit_to_kubernetes(args: LaunchOptions, options: TrainOptions) -> int:
    log_dir = preflight.log_dir_of(options, kubernetes.rank_count(args, options))
    flags = _with_log_dir(args.flags, log_dir) + _clear_once(options, secrets.token_hex(4))
    job = kubernetes.describe_job(args, options, flags, str(log_dir))
    if loss := kubernetes.loss_of_run_folder(job, str(log_dir)):
        if not (args.dry_run or args.script or table_of(options).synthetic):
            raise InputError(loss)
        warn(loss)
    if args.dry_run:
        print(job.to_yaml(), end="")
    elif args.script:
        _write_script(args.script, job.to_yaml(), "kubectl create -f")
    else:
        manifest.submit(job)
        print(f"Submitted MPIJob {job.name}")
        say(f"Follow it with: {manifest.kubectl(job, 'logs -f', 'job/{}-launcher')}")
    return EXIT_DONE


def _write_script(path: Path, text: str, submit_command: str) -> None:
    try:
        write_atomically(path, os.fsencode(text))
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}.") from error
    say(f"Submit it with: {submit_command} {shlex.quote(str(path))}")


def _run_on_sagemaker(args: LaunchOptions) -> int:
    root = sagemaker.root_folder()
    with sagemaker.reporting_failure(root), tempfile.TemporaryDirectory(prefix="hvdtrain-") as scratch:
        container = sagemaker.read_container(root)
        flags = [*container.flags(Path(scratch)), *args.flags]
        options = parse_options(flags)
        ranks = container.ranks_per_host() or (options.device != "cpu" and nvidia_gpu_count()) or 1
        all_ranks = ranks * len(container.hosts)
        log_dir = preflight.log_dir_of(options, all_ranks)
        run = container.working_folder(log_dir)
        if container.streams(options.data_dir) and not options.stage_dir:
            flags.append(f"--stage_dir={scratch}")
        if run != log_dir and 0 < options.keep_checkpoints < LEAST_CHECKPOINTS:
            flags.append(f"--keep_checkpoints={LEAST_CHECKPOINTS}")
        program = _program(flags, run)
        if args.dry_run:
            print(shlex.join(program))
            return EXIT_DONE
        with container.mirroring(log_dir):
            preflight.check(replace(options, log_dir=run), all_ranks)
            program += _clear_once(options, sagemaker.job_name())
            return sagemaker.train(container, program, ranks, run, args.grace)


def _become_rank(args: LaunchOptions, transport: Transport, place: Placement) -> int:
    """Replaces this process with a training rank.

    srun or mpirun has already started this process as one of several, so there is nothing left to launch.
    """
    if args.np not in (None, place.size):
        raise InputError(f"-np {args.np} contradicts {place.size_variable}={place.size}. Leave -np out.")
    program = python_module("hvdtrain", *args.flags)
    if not args.dry_run:
        os.execve(program[0], program, os.environ | transport.step_variables())
    print(shlex.join(program))
    return EXIT_DONE


def _program(flags: Sequence[str], log_dir: Path) -> list[str]:
    return python_module("hvdtrain", *_with_log_dir(flags, log_dir))


def _with_log_dir(flags: Sequence[str], log_dir: Path) -> list[str]:
    """Returns the flags with an explicit --log_dir, so that a restart finds a run folder with a timestamped name."""
    is_last = [*flags[-2:]] == ["--log_dir", str(log_dir)] or [*flags[-1:]] == [f"--log_dir={log_dir}"]
    return [*flags, *([] if is_last else [f"--log_dir={log_dir}"])]


def _clear_once(options: TrainOptions, job_name: str) -> list[str]:
    """Returns the --clear_once flag that makes --clear_log act only once for this job.

    The launcher cannot just drop --clear_log on a restart, because only the run folder records whether an earlier start
    got as far as clearing it.
    """
    return [f"--clear_once={job_name}"] if options.clear_log and not options.clear_once else []


def _refuse_contradictions(args: LaunchOptions) -> None:
    chosen = [scheduler for scheduler in _SCHEDULERS if getattr(args, scheduler.lower())]
    if len(chosen) > 1:
        raise InputError(f"{' and '.join(f'--{name.lower()}' for name in chosen)} exclude each other. Keep one.")
    for flag in (flag for flags in _SCHEDULERS.values() for flag in flags if getattr(args, flag)):
        takers = [scheduler for scheduler, flags in _SCHEDULERS.items() if flag in flags]
        if not set(takers) & set(chosen):
            switches = " or ".join(f"--{name.lower()}" for name in takers)
            raise InputError(f"--{flag} describes a {' or '.join(takers)} job. Add {switches}.")
    if chosen and where.names_hosts(args):
        raise InputError(f"{chosen[0]} chooses the hosts. Leave them out.")
    if args.kubernetes and args.ssh_port:
        raise InputError("the pods of an MPIJob have their own sshd. Leave out -p.")
    if args.slurm and args.gloo:
        raise InputError("srun starts the ranks through MPI. Leave out --gloo.")
    if args.sagemaker and (args.np or args.min_np or args.restarts):
        raise InputError(
            "--sagemaker takes no -np, --min_np or --restarts. The hyperparameter ranks_per_host sets ranks."
        )
    if args.min_np and args.mpi:
        raise InputError("MPI cannot go on without a rank, so --min_np uses Gloo. Leave out --mpi.")
    if args.min_np and args.np and args.min_np > args.np:
        raise InputError(f"--min_np {args.min_np} is more than -np {args.np}, which is the most ranks to use.")
