"""Each optimizer's state and table keys. The update rules are in `hvdtrain.engine.optimizers`."""

from typing import NamedTuple


class OptimizerTraits(NamedTuple):
    slots: tuple[str, ...]  # the names of its state in a checkpoint
    keys: tuple[str, ...]  # the keys of a table that only some optimizers take
    decouples_decay: bool
    # The learning rates from which `tune` starts its search. None of these has been tried on ImageNet.
    usual_rate: float | None  # for training from scratch at a batch of 128; None if it depends on the kind of model
    finetuning_factor: float  # multiplies `usual_rate` for fine-tuning
    head_rate: float  # for a new head on a frozen backbone


_VELOCITY = ("momentum",)
_MOMENTS = ("adam_mean", "adam_square")
_ADAM_KEYS = ("adam_betas", "adam_epsilon")

OPTIMIZERS = {
    "nesterov": OptimizerTraits(_VELOCITY, ("momentum",), False, 0.4, 0.025, 0.05),
    "momentum": OptimizerTraits(_VELOCITY, ("momentum",), False, 0.4, 0.025, 0.05),
    "adam": OptimizerTraits(_MOMENTS, _ADAM_KEYS, False, None, 1, 0.01),
    "adamw": OptimizerTraits(_MOMENTS, _ADAM_KEYS, True, None, 1, 0.01),
    "lars": OptimizerTraits(_VELOCITY, ("momentum", "lars_trust"), False, 2, 0.1, 2),
    "lamb": OptimizerTraits(_MOMENTS, _ADAM_KEYS, True, 2e-3, 0.1, 0.01),
    "muon": OptimizerTraits(_MOMENTS, ("momentum", *_ADAM_KEYS), True, None, 1, 0.01),
}
