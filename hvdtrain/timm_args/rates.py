"""Expresses timm's learning rate schedules as phases."""

import itertools
import math
from typing import Any

from hvdtrain.timm_args.arguments import Arguments


def rate_phases(args: Arguments, global_batch: int) -> list[dict[str, Any]]:
    """Returns phases with their epochs and rates. A new phase begins at `mixup_off_epoch` too."""
    rate = args.lr or _scaled_rate(args, global_batch)
    warm_up = 0 if args.sched == "none" else args.warmup_epochs
    start = warm_up if args.warmup_prefix else 0  # where the schedule's own clock starts, even during the warm-up
    end = start + args.epochs
    curves: list[tuple[float, dict[str, Any]]] = [(0, {"lr": [args.warmup_lr, rate], "lr_span": [0, warm_up]})]
    if args.sched in ("cosine", "poly"):
        curve = {"lr": [rate, args.min_lr], "lr_method": args.sched, "lr_span": [start, end]}
        curves += [(warm_up, curve | ({"lr_power": args.decay_rate} if args.sched == "poly" else {}))]
        curves += [(max(warm_up, end), {"lr": args.min_lr})]
        end += args.cooldown_epochs
    else:
        for count, epoch in enumerate([0, *_decay_epochs(args)]):
            curves.append((max(warm_up, start + epoch), {"lr": rate * args.decay_rate**count}))
    edges = sorted({end, *(edge for edge in (args.mixup_off_epoch, *(at for at, _ in curves)) if edge < end)})
    phases = []
    for first, last in itertools.pairwise(edges):
        keys = next(keys for at, keys in reversed(curves) if at <= first)
        phases.append(
            {"epoch": [first, last], **{key: it for key, it in keys.items() if key != "lr_span" or it != [first, last]}}
        )
    return phases


def _scaled_rate(args: Arguments, global_batch: int) -> float:
    scaling = args.lr_base_scale or ("sqrt" if args.opt in ("adam", "adamw", "lamb") else "linear")
    return args.lr_base * (global_batch / args.lr_base_size) ** (0.5 if scaling == "sqrt" else 1)


def _decay_epochs(args: Arguments) -> list[float]:
    """Returns the epochs from which the rate is lower. timm's milestones take effect one of its time steps early."""
    if args.sched == "multistep":
        return sorted(epoch if args.sched_on_updates else epoch - 1 for epoch in args.decay_milestones)
    if args.sched != "step":
        return []
    counts = range(1, math.ceil(args.epochs / args.decay_epochs))
    if args.sched_on_updates:
        return [round(count * args.decay_epochs, 9) for count in counts]
    # timm's floor division decides the epoch, with its rounding.
    earliest = (math.floor(count * args.decay_epochs) for count in counts)
    return [epoch + (epoch // args.decay_epochs < count) for count, epoch in zip(counts, earliest, strict=True)]
