"""Time each phase's input, compute and allreduce, alone and together. Launch this command as you launch training."""

import argparse

from hvdtrain.cli import flags
from hvdtrain.cli.output import print_json, print_table
from hvdtrain.cluster.watchdog import join_job
from hvdtrain.errors import EXIT_DONE, InputError
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.options import BenchOptions
from hvdtrain.strategy.overrides import table_of

_ADVICE = {
    "input": "add cores, raise --cache_gb, use --stage_dir, or prepare a size nearer to the phase's",
    "compute": "the device is the limit, as it should be",
    "allreduce": "try --compression fp16, a larger batch, or `hvdtrain doctor` on the network",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, BenchOptions)


def run(args: argparse.Namespace) -> int:
    clock = Clock()
    options = flags.options_from(args, BenchOptions)
    table = table_of(options)
    cluster, watchdog = join_job(options)
    with watchdog:
        from hvdtrain.training.bench import bench

        speeds = bench(table, options, cluster, clock)
    if cluster.rank > 0:
        return EXIT_DONE
    if args.json:
        print_json(speeds.model_dump(mode="json"))
    else:
        ranks = f"one of {speeds.as_ranks} ranks" if speeds.as_ranks else f"{speeds.world_size} rank(s)"
        print(f"{speeds.model} on {ranks}, {speeds.precision}{' with XLA' if speeds.xla else ''}; ms a step:")
        rows = [
            [
                it.phase,
                "{}x{}".format(*it.image_size),
                *(f"{1000 * seconds:.1f}" for seconds in (it.input, it.compute, it.allreduce, it.together)),
                f"{it.images_per_second:,.0f}",
                f"{it.bottleneck}: {_ADVICE[it.bottleneck]}",
            ]
            for it in speeds.phases
        ]
        print_table(["phase", "size", "input", "compute", "allreduce", "together", "img/s", "bottleneck"], rows)
    if args.out:
        try:
            args.out.write_text(speeds.model_dump_json(indent=2))
        except OSError as error:
            raise InputError(f"--out {args.out}: cannot be written: {error.strerror}.") from error
    return EXIT_DONE
