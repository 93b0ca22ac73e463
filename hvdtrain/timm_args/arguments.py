"""Sorts timm's training arguments into those that are translated, those that are harmless, and those that are refused.

Names and defaults are those of timm 1.0. A few names of older releases are known too."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.strategy import values as v
from hvdtrain.strategy.syntax import Document
from hvdtrain.strategy.table import MAX_EPOCHS

_Epochs = Annotated[int, Field(ge=0, le=MAX_EPOCHS)]
_Channels = Annotated[list[v.Number], Field(min_length=1, max_length=3)]

_HARMLESS = {
    "where the data is, which --data_dir says": """
        data data_dir dataset dataset_download dataset_trust_remote_code train_split input_key target_key num_classes
        train_num_samples val_num_samples
    """,
    "how PyTorch runs": """
        channels_last fuser grad_checkpointing fast_norm torchscript torchcompile torchcompile_mode aot_autograd device
        device_modules no_ddp_bb synchronize_step local_rank rank world_size distributed amp_impl workers worker_seeding
        pin_mem no_prefetcher prefetcher use_multi_epochs_loader dist_bn model_ema_force_cpu model_ema_warmup
    """,
    "logs, checkpoints and restarts": """
        config output experiment log_interval recovery_interval checkpoint_hist save_images log_wandb wandb_project
        wandb_tags wandb_resume_id resume no_resume_opt
    """,
    "details of something that is refused": """
        lr_noise_pct lr_noise_std lr_cycle_decay patience_epochs lr_decay_fn lr_stable_timescale distill_loss_weight
        task_loss_weight train_batch_sizes train_batches_per_epoch variable_batch_loss_scale
    """,
}
_HARMLESS_NAMES = {name for names in _HARMLESS.values() for name in names.split()}
_DETAILS_OF_REFUSED = r"naflex_(?!loader)\w+|kd_(?!model_name)\w+|train_size_\w+"
# Arguments that hvdtrain follows only while they are off.
_OFF = """
    class_map initial_checkpoint pretrained_path start_epoch head_init_scale head_init_bias layer_decay_min_scale
    layer_decay_no_opt_scale opt_kwargs lr_noise epoch_repeats no_aug grayscale_prob gaussian_blur_prob aug_splits
    jsd_loss jsd bce_pos_weight resplit cutmix_minmax drop_connect drop_block bn_eps bn_tf split_bn tta naflex_loader
    kd_model_name train_img_sizes
""".split()  # noqa: SIM905
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("lr_cycle_mul", "lr_cycle_limit", "lr_k_decay", "color_jitter_prob", "num_gpu"), (1,)),
    "in_chans": (3,),
    "input_img_mode": ("RGB",),
    "model_dtype": ("float32",),
    "train_crop_mode": ("rrc",),
    "train_interpolation": ("random", "bilinear", "bicubic", ""),
}


class Arguments(BaseModel):
    """The arguments that are translated."""

    model: str = "resnet50"
    pretrained: bool = False
    model_kwargs: dict[Literal["img_size"], v.Side] = {}
    gp: Literal["avg", "token"] | None = None
    img_size: v.Side | None = None
    input_size: tuple[Literal[3], v.Side, v.Side] | None = None
    crop_pct: v.Share | None = None
    mean: _Channels | None = None
    std: _Channels | None = None
    interpolation: Literal["", "bilinear", "bicubic"] = ""
    batch_size: v.Count = 128
    validation_batch_size: v.Count | None = None
    grad_accum_steps: v.Count = 1
    amp: bool = False
    apex_amp: bool = False
    native_amp: bool = False
    amp_dtype: Literal["float16", "bfloat16"] = "float16"
    seed: v.Whole = 42

    opt: v.Word[Literal["sgd", "nesterov", "momentum", "adam", "adamw", "lamb"]] = "sgd"
    opt_eps: v.Positive | None = None
    opt_betas: tuple[v.BelowOne, v.BelowOne] | None = None
    momentum: v.BelowOne = 0.9
    weight_decay: v.NonNegative = 2e-5
    clip_grad: v.Positive | None = None
    clip_mode: str = "norm"
    layer_decay: v.Share | None = None
    model_ema: bool = False
    model_ema_decay: v.BelowOne = 0.9998

    sched: Literal["cosine", "poly", "step", "multistep", "constant", "none"] = "cosine"
    sched_on_updates: bool = False
    lr: v.NonNegative | None = None
    lr_base: v.Positive = 0.1
    lr_base_size: v.Count = 256
    lr_base_scale: Literal["", "linear", "sqrt"] = ""
    warmup_lr: v.NonNegative = 1e-5
    min_lr: v.NonNegative = 0
    epochs: Annotated[_Epochs, Field(ge=1)] = 300
    warmup_epochs: _Epochs = 5
    warmup_prefix: bool = False
    cooldown_epochs: _Epochs = 0
    decay_epochs: Annotated[v.Number, Field(ge=0.1)] = 90
    decay_milestones: list[int] = [90, 180, 270]
    decay_rate: v.Positive = 0.1

    scale: v.Range[v.Share] = (0.08, 1.0)
    ratio: v.Range[v.Positive] = (3 / 4, 4 / 3)
    hflip: v.Probability = 0.5
    vflip: v.Probability = 0
    color_jitter: v.BelowOne | None = 0.4
    aa: str | None = None
    aug_repeats: Annotated[int, Field(ge=0, le=64)] = 0
    reprob: v.Probability = 0
    remode: str = "pixel"
    recount: int = 1
    mixup: Annotated[v.Number, Field(ge=0, le=4)] = 0
    cutmix: Annotated[v.Number, Field(ge=0, le=4)] = 0
    mixup_prob: float = 1
    mixup_switch_prob: float = 0.5
    mixup_mode: str = "batch"
    mixup_off_epoch: _Epochs = 0
    smoothing: v.BelowOne = 0.1
    bce_loss: bool = False
    bce_sum: bool = False
    bce_target_thresh: v.BelowOne | None = None
    drop: v.BelowOne = 0
    drop_path: v.BelowOne | None = None
    bn_momentum: v.Share | None = None
    sync_bn: bool = False

    val_split: str = "validation"
    val_interval: v.Count = 1
    eval_metric: Literal["top1", "top5", "loss"] = "top1"

    def unfollowed(self) -> dict[str, str]:
        """Returns the arguments whose values hvdtrain cannot follow beside the others, each with what it takes."""
        needed: dict[str, tuple[Any, ...]] = {"hflip": (0, 0.5), "vflip": (0, 0.5)}
        needed["gp"] = (None, "token" if re.match("vit|deit", self.model) else "avg")
        if self.clip_grad:
            needed["clip_mode"] = ("norm",)
        if self.reprob:
            needed |= {"remode": ("pixel",), "recount": (1,)}
        if self.mixup or self.cutmix:
            needed |= {"mixup_prob": (1,), "mixup_mode": ("batch",)}
        if self.mixup and self.cutmix:
            needed["mixup_switch_prob"] = (0.5,)
        if self.grad_accum_steps > 1:
            needed["sync_bn"] = (False,)
        problems = {name: _only(values) for name, values in needed.items() if getattr(self, name) not in values}
        if self.aa and not re.fullmatch(r"rand(-(m|n|mstd|p)[\d.]+)*-inc1(-(m|n|mstd|p)[\d.]+)*", self.aa):
            problems["aa"] = "hvdtrain has timm's RandAugment only with inc1, as in rand-m9-mstd0.5-inc1"
        if self.scale[0] == 1:
            problems["scale"] = "hvdtrain would stretch the whole image, where timm crops its centre"
        return problems


def read_arguments(document: Document) -> Arguments:
    """Raises one InputError that names every argument that is unknown or cannot be followed."""
    given = document.value
    if not isinstance(given, dict) or not given:
        raise InputError(f"{document.name}: should hold timm's arguments as `name: value`, as its args.yaml does.")
    known = {*Arguments.model_fields, *_HARMLESS_NAMES, *_OFF, *_SUPPORTED}
    problems = {}
    for name, value in given.items():
        if name in _OFF and value:
            problems[name] = "hvdtrain has nothing like it"
        elif name in _SUPPORTED and value not in (None, *_SUPPORTED[name]):
            problems[name] = _only(_SUPPORTED[name])
        elif name not in known and not re.fullmatch(_DETAILS_OF_REFUSED, name):
            problems[name] = f"hvdtrain does not know it.{did_you_mean(name, known)}".removesuffix(".")
    try:
        arguments = Arguments.model_validate(given)
    except ValidationError as error:
        for problem in reversed(error.errors()):
            problems[str(problem["loc"][0])] = problem["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        arguments = Arguments.model_validate({name: it for name, it in given.items() if name not in problems})
    problems |= arguments.unfollowed()
    if problems:
        lines = [f"{document.place(name)}: {name:.80} is {given[name]!r:.80}: {it}" for name, it in problems.items()]
        raise InputError(
            f"{document.name}: no table would train as timm does with these arguments. Change or remove them.\n"
            + "\n".join(lines)
        )
    return arguments


def _only(values: tuple[Any, ...]) -> str:
    return f"hvdtrain follows only {' or '.join(map(repr, values))}"
