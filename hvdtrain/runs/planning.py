"""Describes what a table will do, without running it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.flags import at_least, flag_group, path, whole_numbers
from hvdtrain.runs.job import open_job
from hvdtrain.runs.options import CommonOptions
from hvdtrain.strategy.forecast import forecast
from hvdtrain.strategy.micro_batches import grain_for, parts_per_slice, rank_count_advice
from hvdtrain.strategy.model_names import canonical_name
from hvdtrain.strategy.overrides import settle_ranks, table_of
from hvdtrain.strategy.pixel_scale import rescaling_notice
from hvdtrain.strategy.plan import Plan
from hvdtrain.strategy.speeds import read_speeds
from hvdtrain.terminal import warn

_IMAGENET_TRAIN = 1_281_167
_flag = flag_group(None)


@dataclass(frozen=True)
class PlanOptions(CommonOptions):
    data_dir: Path | None = _flag(
        None, path, "D", "the folder with a subfolder for each image size (default: assume ImageNet)"
    )
    train_images: int | None = _flag(
        None, at_least(1), "N", "plan for this many training images, without reading any data"
    )
    np: int | None = _flag(
        None, at_least(1), "N", "the number of ranks that will run (default: the table's, or 1)", aliases=("-np",)
    )
    lr_at: Sequence[int] = _flag((), whole_numbers, "STEPS", "also print the learning rate at these steps, as in 0,625")
    bench: Path | None = _flag(None, path, "FILE", "predict the time from the output of `hvdtrain bench --json`")
    price: float | None = _flag(
        None, at_least(0.0), "PER_HOUR", "the hourly price of all ranks together; with --bench, also predict the cost"
    )
    network_gbps: float | None = _flag(
        None,
        at_least(0.001),
        "GBIT",
        "each host's network speed, to predict the time on more hosts than --bench measured",
    )
    plot: Path | None = _flag(None, path, "FILE", "draw the schedule into a .png, .svg or .pdf file")


def describe_plan(options: PlanOptions) -> dict[str, Any]:
    if options.data_dir and options.train_images:
        raise InputError("give --data_dir or --train_images, not both.")
    for flag in ("price", "network_gbps"):
        if getattr(options, flag) is not None and not options.bench:
            raise InputError(f"--{flag} needs --bench, the output of `hvdtrain bench --json`.")
    speeds = read_speeds(options.bench) if options.bench else None
    table = table_of(options)
    canonical_name(table.model)
    running = options.np or (speeds and speeds.world_size) or options.num_gpus or table.ranks or 1
    table = settle_ranks(table, running, options.num_gpus)
    if options.data_dir and not table.synthetic:
        plan = open_job(table, options.data_dir, options.label_base).plan
    else:
        known = table.synthetic.train if table.synthetic else speeds.train_images if speeds else _IMAGENET_TRAIN
        plan = Plan(table, options.train_images or known)
    parts_per_slice(plan, running)
    if notice := rescaling_notice(table):
        warn(notice)

    document = _outline(plan) | {"lr_at": {str(step): plan.at(step).lr for step in options.lr_at}}
    document["rank_advice"] = rank_count_advice(plan, running, grain_for(table))
    if speeds:
        document["forecast"] = forecast(plan, speeds, running, options.price, options.network_gbps)
    if options.plot:
        from hvdtrain.runs.charts import draw_schedule

        draw_schedule(plan, options.plot)
    return document


def _outline(plan: Plan) -> dict[str, Any]:
    phases = [
        {
            "start_step": phase.start_step,
            "end_step": phase.end_step,
            "global_batch": phase.global_batch,
            "image_size": list(phase.settings.image_size),
            "train_images": phase.images,
            **phase.settings.model_dump(mode="json", include={"epoch", "lr_method", "batch_size", "data_dir"}),
            "lr": list(phase.settings.first_and_last_rate()),
        }
        for phase in plan.phases
    ]
    return {"total_steps": plan.total_steps, "ranks": plan.slices, "model": plan.table.model, "phases": phases}
