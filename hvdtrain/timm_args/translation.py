"""Translates timm's training arguments into a table's text."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.errors import InputError
from hvdtrain.models.hub.config import Config
from hvdtrain.models.hub.files import ModelFiles
from hvdtrain.models.hub.preprocessing import IMAGENET_MEAN, IMAGENET_STD, TimmPreprocessing
from hvdtrain.strategy.loading import MAX_TABLE_BYTES, checked_table
from hvdtrain.strategy.syntax import parse
from hvdtrain.strategy.writing import table_lines
from hvdtrain.text_files import read_text
from hvdtrain.timm_args.arguments import Arguments, read_arguments
from hvdtrain.timm_args.rates import rate_phases

_PREPARED_SIDE = 320
_PATCH = 16
_SIZES = {"tiny": "ti", "small": "s", "base": "b", "large": "l"}


class _Model(NamedTuple):
    """One of timm's architectures, with the preprocessing of its default weights, which timm uses from scratch too."""

    ours: str
    tag: str
    crop_pct: float
    options: dict[str, Any] = {}  # noqa: RUF012
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


_HALVES = (0.5, 0.5, 0.5)
_MODELS = {
    **{f"resnet{depth}": _Model(f"resnet{depth}", "a1_in1k", 0.95) for depth in (18, 34, 50)},
    **{f"resnet{depth}": _Model(f"resnet{depth}", "a1h_in1k", 0.95) for depth in (101, 152)},
    **{
        f"vit_{size}_patch16_224": _Model(
            f"vit_{short}16", f"augreg{'2' if size == 'base' else ''}_in21k_ft_in1k", 0.9, {}, _HALVES, _HALVES
        )
        for size, short in _SIZES.items()
    },
    **{f"deit_{size}_patch16_224": _Model(f"vit_{_SIZES[size]}16", "fb_in1k", 0.9) for size in list(_SIZES)[:3]},
    **{
        f"deit3_{size}_patch16_224": _Model(f"vit_{_SIZES[size]}16", "fb_in1k", 0.9, {"layer_scale": 1e-6})
        for size in list(_SIZES)[1:]
    },
    "convnext_tiny": _Model("convnext_t", "in12k_ft_in1k", 0.95),
    "convnext_small": _Model("convnext_s", "in12k_ft_in1k", 0.95),
    "convnext_base": _Model("convnext_b", "fb_in22k_ft_in1k", 0.875),
    "mobilenetv2_050": _Model("mobilenet_v2", "lamb_in1k", 0.875, {"alpha": 0.5}),
    "mobilenetv2_100": _Model("mobilenet_v2", "ra_in1k", 0.875),
    "mobilenetv2_140": _Model("mobilenet_v2", "ra_in1k", 0.875, {"alpha": 1.4}),
}


def import_args(path: Path, ranks: int) -> str:
    """Returns the text of a table that trains as timm would on `ranks` GPUs."""
    document = parse(read_text(path, MAX_TABLE_BYTES), str(path))
    args = read_arguments(document)
    architecture, _, tag = args.model.removeprefix("hf-hub:").removeprefix("timm/").partition(".")
    if not (model := _MODELS.get(architecture)):
        raise InputError(
            f"{document.place('model')}: model is {args.model!r:.80}: it should be one of {', '.join(_MODELS)}."
        )
    source = f"timm/{architecture}.{tag or model.tag}"
    try:
        shown = _preprocessing(args, model, source)
    except InputError as error:
        raise InputError(f"{document.place('model')}: {source}: {error}") from error
    slices = ranks * args.grad_accum_steps
    values: dict[str, Any] = {"ranks": slices, "seed": args.seed}
    if args.pretrained:
        values["pretrained"] = source
    else:
        grid = {"grid": shown.input_size[1] // _PATCH} if model.ours.startswith("vit") else {}
        values |= {"model": model.ours, "model_options": model.options | grid}
    normalisation = shown.normalisation()
    values |= {key: [round(it, 6) for it in getattr(normalisation, key)] for key in ("mean", "std")}
    values |= _update(args) | _loss(args)
    values["sync_batch_norm"] = args.sync_bn and ranks > 1
    phases = rate_phases(args, slices * args.batch_size)
    for phase in phases:
        if args.mixup_off_epoch and phase["epoch"][0] >= args.mixup_off_epoch:
            phase |= {"mixup": 0, "cutmix": 0}
    _, height, width = shown.input_size
    scaled = math.floor(min(height, width) / shown.crop_pct)
    every_phase = {
        "batch_size": args.batch_size,
        "image_size": [height, width],
        "data_dir": str(max(scaled, _PREPARED_SIDE)),
    }
    every_phase["lr_every"] = "step" if args.sched_on_updates else "epoch"
    values |= {"every_phase": _stated(every_phase | _augmentation(args)), "phases": phases}
    values["eval"] = "off"
    if args.val_split:
        values["eval"] = {
            "crop": "snapped" if shown.crop_mode == "center" else "squash",
            "crop_fraction": min(height, width) / scaled,
            "interpolation": shown.interpolation,
            "batch_size": args.validation_batch_size or args.batch_size,
            "every_epochs": args.val_interval,
            "metric": args.eval_metric,
        }
    heading = f"# From timm's training arguments, for {ranks} GPU(s). docs/timm.md says what still differs from timm."
    text = "\n".join([heading, *table_lines(_stated(values))]) + "\n"
    checked_table(parse(text, f"the table for {path}"))
    return text


def _preprocessing(args: Arguments, model: _Model, source: str) -> TimmPreprocessing:
    """Returns the model's own preprocessing, with the arguments laid over it."""
    values: dict[str, Any] = {
        "crop_pct": model.crop_pct,
        "mean": model.mean,
        "std": model.std,
        "interpolation": "bicubic",
    }
    if not source.endswith(f".{model.tag}"):
        config = Config.from_json(ModelFiles(source).config())
        values = {key: it for key, it in config.settings.items() if key in TimmPreprocessing.model_fields}
    if side := args.img_size or args.model_kwargs.get("img_size"):
        values["input_size"] = (3, side, side)
    given = args.model_dump(include={"input_size", "crop_pct", "interpolation", "mean", "std"})
    for key in ("mean", "std"):
        if given[key] and len(given[key]) == 2:
            raise InputError(f"{key} should have one number, or three.")
        given[key] = given[key] and (given[key] * 3)[:3]
    return TimmPreprocessing.model_validate(values | {key: it for key, it in given.items() if it})


def _update(args: Arguments) -> dict[str, Any]:
    keys: dict[str, Any] = {"optimizer": "nesterov" if args.opt == "sgd" else args.opt}
    if args.opt in ("sgd", "nesterov", "momentum"):
        keys["momentum"] = args.momentum
    else:
        keys |= {"adam_betas": args.opt_betas, "adam_epsilon": args.opt_eps or (1e-6 if args.opt == "lamb" else None)}
    has_amp = args.amp or args.apex_amp or args.native_amp
    return keys | {
        "weight_decay": args.weight_decay,
        "decayed": "kernels",
        "layer_decay": args.layer_decay,
        "clip_norm": min(args.clip_grad or 1, 1) if args.opt == "lamb" else args.clip_grad,  # timm's LAMB clips too
        "ema": args.model_ema_decay if args.model_ema else None,
        "bn_statistics": "moving",
        "bn_momentum": args.bn_momentum and 1 - args.bn_momentum,
        "precision": "fp32" if not has_amp else "bf16" if args.amp_dtype == "bfloat16" else None,
        "loss_scale": "dynamic" if has_amp and args.amp_dtype == "float16" else None,
    }


def _loss(args: Arguments) -> dict[str, Any]:
    keys: dict[str, Any] = {"label_smoothing": args.smoothing}
    if args.bce_loss and (args.smoothing or args.mixup or args.cutmix):  # otherwise timm ignores bce_loss
        keys |= {"loss": "bce_sum" if args.bce_sum else "bce", "target_threshold": args.bce_target_thresh}
    return keys


def _augmentation(args: Arguments) -> dict[str, Any]:
    return {
        "crop_area": args.scale,
        "crop_aspect": args.ratio,
        "flip": args.hflip > 0,
        "flip_vertical": args.vflip > 0 or None,
        "randaugment": args.aa or None,
        "color_jitter": None if args.aa else args.color_jitter,  # timm drops it beside RandAugment
        "random_erasing": args.reprob or None,
        "repeats": args.aug_repeats or None,
        "mixup": args.mixup or None,
        "cutmix": args.cutmix or None,
        "drop_path": args.drop_path or None,
        "dropout": args.drop or None,
    }


def _stated(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: it for key, it in keys.items() if it not in (None, {})}
