"""The messages that a run prints at its start and its end."""

from collections.abc import Iterator
from typing import Any

from hvdtrain.input.resources import Resources
from hvdtrain.metrics.wording import describe_earlier_best, describe_only_answer, describe_raw, describe_scores
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.goodput import describe_goodput
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.micro_batches import rank_count_advice
from hvdtrain.strategy.pixel_scale import rescaled_statistics, rescaling_notice
from hvdtrain.terminal import duration
from hvdtrain.training.replica import Replica
from hvdtrain.version import VERSION


def describe_start(replica: Replica, state: RunState, options: TrainOptions) -> Iterator[str]:
    plan = replica.job.plan
    table = replica.job.table
    cluster = replica.cluster
    spec = replica.learner.network.spec
    device = cluster.device.model if cluster.device.is_gpu else f"CPU ({cluster.device.cores} thread(s) each)"
    scaling = replica.learner.scaling
    numerics = state.precision + (" with XLA" if replica.learner.xla else "")
    if scaling.initial != 1:
        numerics += f", loss scale {'dynamic' if scaling.is_dynamic else format(scaling.initial, 'g')}"
    yield f"hvdtrain {VERSION}: {options.strategy} on {cluster.size} rank(s), {device}, {numerics}"
    source = f" from {table.pretrained}" if table.pretrained else ""
    outputs = f"{spec.projection} features of its teacher" if spec.projection else f"{spec.classes} classes"
    yield (
        f"{table.model}{source}, {outputs}, "
        f"{table.optimizer}, weight decay {table.weight_decay:g}, seed {table.seed}; batches and rates are for "
        f"{plan.slices} rank(s)"
    )
    for phase in plan.phases:
        settings = phase.settings
        parts = replica.parts_per_slice[phase.index]
        size = "" if table.synthetic else "{}x{} px, ".format(*settings.image_size)
        first_rate, last_rate = settings.first_and_last_rate()
        passes = len(replica.micro_batches(phase))
        yield (
            f"  phase {phase.index + 1}: steps {phase.start_step}-{phase.end_step}, {size}global batch "
            f"{phase.global_batch}, rate {first_rate:g} to {last_rate:g} ({settings.lr_method})"
            + (f", each batch of {settings.batch_size} split in {parts}" if parts > 1 else "")
            + (f", accumulated over {passes} passes" if passes > 1 else "")
            + _where_images_are_kept(replica.resources, phase.index)
        )
    if advice := rank_count_advice(plan, cluster.size, replica.grain):
        yield advice
    if replica.learner.network.batch_norm_momenta and cluster.rank == 0 and replica.cuts_slices:
        yield "Some slices are cut to share them evenly, so batch norm sees smaller groups. --whole_slices avoids that."
    in_use = spec.normalisation  # a resumed run keeps the normalisation that it began with
    is_rescaled = all(getattr(in_use, key) == values for key, values in rescaled_statistics(table).items())
    if is_rescaled and (notice := rescaling_notice(table)):
        yield notice
    if state.precision == "bf16" and cluster.device.is_before_ampere:
        yield "This GPU has no bf16 arithmetic, and computes it slowly in fp32. --precision fp16 uses its tensor cores."
    if table.sync_batch_norm:
        yield "XLA is off, because sync_batch_norm puts collectives inside the model."
    if state.step:
        yield f"Resuming from the checkpoint of step {state.step}."


def _where_images_are_kept(resources: Resources, phase: int) -> str:
    if cache := resources.device_caches.get(phase):
        return f", images kept on the device ({cache.slots.bytes / 1e9:.1f} GB)"
    if slots := resources.host_slots.get(phase):
        return f", {slots.share:.0%} of the images kept in memory ({slots.bytes / 1e9:.1f} GB)"
    return ""


def describe_end(summary: dict[str, Any], options: TrainOptions) -> str:
    words = f"{summary['status'].capitalize()} at step {summary['step']} ({summary['reason']})"
    words += f" after {duration(summary['clock']['total'])}."
    if scores := summary["eval"]:
        words += f" At step {summary['eval_step']}: {describe_scores(scores)}"
    if raw := summary["eval_raw"]:
        words += f" That is the weights' average; {describe_raw(scores, raw)}"
    if summary["only_answer"]:
        words += f" {describe_only_answer(summary['only_answer'])}"
    words += describe_earlier_best(summary)
    if summary["skipped_steps"]:
        words += f" {summary['skipped_steps']} step(s) overflowed and were skipped."
    if summary["goodput"]["interruptions"]:
        words += f" {describe_goodput(summary['goodput'])}"
    words += f" Saved in {options.log_dir}"
    if summary["status"] == "done":
        return words + "."
    return words + f"; the same command{' without --clear_log' if options.clear_log else ''} resumes it."
