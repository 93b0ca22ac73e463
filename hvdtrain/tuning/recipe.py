"""Rules of thumb for the parts of a table that are not measured. docs/tuning.md gives their sources."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hvdtrain.strategy.optimizers import OPTIMIZERS
from hvdtrain.strategy.values import means_nothing
from hvdtrain.tuning.schedule import Stage, phases_of, significant, spans_of
from hvdtrain.tuning.survey import Survey

SMALL_IMAGE = 64  # the largest side, in pixels, of an image that counts as small
IMBALANCED = 3
_SMALL_IMAGE_MODELS = ("resnet8", "resnet20", "resnet18_cifar")
_PIXELS_A_BATCH = 256 * 224**2  # ResNet-50 in fp16 then fits in 16 GB
_SMALLEST_SLICE = 8  # batch norm needs at least this many images
_EPOCHS_FOR_RANDAUGMENT = 100
_IMAGES_FOR_THE_BACKBONE = 64


@dataclass(frozen=True)
class Machine:
    ranks: int
    is_gpu: bool
    has_fast_bf16: bool
    name: str  # the GPU's model, or the number of CPU cores


def default_model(data: Survey, machine: Machine, budget: float) -> str:
    if data.side <= SMALL_IMAGE:
        is_long = budget * machine.ranks > data.images / 10
        return "resnet18_cifar" if machine.is_gpu else "resnet20" if is_long else "resnet8"
    return "resnet50" if machine.is_gpu and data.images >= 100_000 else "resnet18"


@dataclass(frozen=True)
class Recipe:
    given: dict[str, Any]  # the keys that are fixed, `model` among them
    data: Survey
    machine: Machine
    pretrained_size: int = 224
    batch: int = 0  # the batch size of one slice
    epochs: float = 1  # approximate; a longer run gets more regularisation
    has_time_for_backbone: bool = True
    is_unattended: bool = False  # training starts at once, before anyone has read the table

    @property
    def is_finetuning(self) -> bool:
        return not means_nothing(self.given.get("pretrained"))

    @property
    def keeps_pictures_whole(self) -> bool:
        """Whether images are neither cropped nor mirrored.

        Both could change the label: a class may be defined by a mark in a corner, or be another class's mirror
        image."""
        return self.is_finetuning or self.is_unattended

    @property
    def measures_batch_norm(self) -> bool:
        return self._is_plain_convnet and self.given.get("bn_statistics") != "moving"

    @property
    def trains_backbone(self) -> bool:
        return not self.is_finetuning or (self.has_time_for_backbone and self.data.images >= _IMAGES_FOR_THE_BACKBONE)

    @property
    def evaluates(self) -> bool:
        return self.data.validation_images > 0 and self.given.get("eval", {}).get("enabled") is not False

    @property
    def useful_steps(self) -> int:
        """The number of steps after which fine-tuning mostly memorises the training images."""
        return max(200 if self.trains_backbone else 100, 20 * (self.data.images // self.global_batch))

    @property
    def slices(self) -> int:
        return max(1, min(self.machine.ranks, self.data.images // _SMALLEST_SLICE))

    @property
    def global_batch(self) -> int:
        return self.batch * self.slices

    @property
    def patch(self) -> int | None:
        match = re.fullmatch(r"vit_\D+(\d+)", self.given["model"])
        return int(self.given.get("model_options", {}).get("patch", match[1])) if match else None

    @property
    def stride(self) -> int:
        """The approximate size in pixels of one cell of the last feature map.

        A user's model is assumed to have a stride that suits the data."""
        model = self.given["model"]
        is_small = model in _SMALL_IMAGE_MODELS or (":" in model and self.data.side <= SMALL_IMAGE)
        return 4 if is_small else 2 * self.patch if self.patch else 32

    @property
    def _is_plain_convnet(self) -> bool:
        return not self.patch and not self.given["model"].lower().startswith("convnext")

    @property
    def optimizer(self) -> str:
        is_resnet = self.given["model"].lower().startswith("resnet")
        return str(self.given.get("optimizer", "nesterov" if is_resnet and not self.is_finetuning else "adamw")).lower()

    def batch_for(self, samples: float, size: int) -> int:
        """Returns the batch size of a slice.

        The useful batch size grows with the number of samples that the run will see, not with the model's size."""
        fewest = 64 if self.machine.is_gpu or self.stride < 16 else 32
        wanted = max(fewest, samples ** (2 / 3) / 43 / self.slices)
        room = max(_SMALLEST_SLICE, _PIXELS_A_BATCH / size**2)
        of_the_data = max(_SMALLEST_SLICE, self.data.images / 4 / self.slices)
        batch = 2 ** min(round(math.log2(wanted)), math.floor(math.log2(min(room, of_the_data, 1024))))
        return min(batch, self.data.images // self.slices)

    @property
    def usual_rate(self) -> float:
        """The learning rate at which the search starts. It grows roughly with the square root of the batch size."""
        traits = OPTIMIZERS[self.optimizer]
        if traits.usual_rate is not None:
            at_128 = traits.usual_rate * (traits.finetuning_factor if self.is_finetuning else 1)
        elif self._is_plain_convnet:
            at_128 = 1e-3 if self.is_finetuning else 3e-3
        else:
            at_128 = 4e-5 if self.is_finetuning else 5e-4
        return significant(at_128 * (self.global_batch / 128) ** 0.4)

    @property
    def head_rate(self) -> float:
        return OPTIMIZERS[self.optimizer].head_rate

    @property
    def crop_area(self) -> float:
        if self.keeps_pictures_whole:
            return 1
        scale, least, most = (2.2, 0.4, 0.85) if self.data.side <= SMALL_IMAGE else (1.2, 0.08, 0.5)
        return round(min(max(scale / math.sqrt(self.epochs), least), most), 2)

    @property
    def uses_randaugment(self) -> bool:
        return not self.keeps_pictures_whole and self.epochs >= _EPOCHS_FOR_RANDAUGMENT

    @property
    def balances(self) -> bool:
        is_chosen = "class_weights" in self.given or "sampling" in self.given.get("every_phase", {})
        return self.data.imbalance >= IMBALANCED and not is_chosen

    def values(self, stages: Sequence[Stage], steps: int, rate: float, every_epochs: float = 0) -> dict[str, Any]:
        """Returns the table's contents, as they are written to its file."""
        warm_up = 0.1 if self.is_finetuning else 0.2
        spans = spans_of(stages, steps, rate, self.head_rate, warm_up)
        phases = phases_of(spans, self.data.images, self.global_batch)
        shared: dict[str, Any] = {"batch_size": self.batch, "crop_area": self.crop_area}
        shared["flip"] = not self.keeps_pictures_whole
        shared |= {"sampling": "balanced"} if self.balances else {}
        shared |= self.given.get("every_phase", {})
        for phase, (stage, *_) in zip(phases, spans, strict=True):
            phase |= {"image_size": stage.size, "data_dir": self.data.folder_for(stage.size)}
            phase |= {"freeze_backbone": True} if stage.frozen else {}
            if self.uses_randaugment and "randaugment" not in shared:
                phase["randaugment"] = {"magnitude": round(9 * stage.size / stages[-1].size)}
        own = {key: value for key, value in self.given.items() if key not in ("every_phase", "eval")}
        return {
            "ranks": self.slices,
            "model": self.given["model"],
            **self._optimisation(rate, steps),
            **own,
            "every_phase": shared,
            "phases": phases,
            "eval": self._evaluation(every_epochs) | self.given.get("eval", {}),
        }

    def _optimisation(self, rate: float, steps: int) -> dict[str, Any]:
        keys: dict[str, Any] = {"optimizer": self.optimizer}
        if OPTIMIZERS[self.optimizer].decouples_decay:
            keys["weight_decay"] = 0.01 if self.is_finetuning else 0.05
        else:  # weight decay x learning rate x steps is about the same in all of the shipped tables
            keys["weight_decay"] = significant(min(max(2 / (rate * steps), 5e-5), 5e-4), 1)
        keys |= {} if self._is_plain_convnet else {"clip_norm": 1}
        smooths = (self.is_finetuning or self.epochs >= 20) and not self.given.get("task")
        keys |= {"label_smoothing": 0.1} if smooths else {}
        if self.machine.is_gpu:
            return keys | {"loss_scale": "dynamic"}
        return keys | ({"precision": "bf16"} if self.machine.has_fast_bf16 else {})

    def _evaluation(self, every_epochs: float) -> dict[str, Any]:
        if not self.data.validation_images:
            return {"enabled": False}
        keys: dict[str, Any] = {"every_epochs": every_epochs}
        # Choose the evaluation crop so that objects look as large as in our training crop, instead of the table's
        # default.
        if not (self.keeps_pictures_whole or "crop_area" in self.given.get("every_phase", {})):
            keys["crop_fraction"] = round(max(0.875, math.sqrt((1 + self.crop_area) / 2)), 3)
        # mAP already weights all classes equally.
        if self.data.imbalance >= IMBALANCED and not self.data.is_multi_label:
            keys["metric"] = "balanced_top1"
        return keys
