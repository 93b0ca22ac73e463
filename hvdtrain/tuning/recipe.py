"""Rules of thumb for the parts of a table that are not measured. docs/tuning.md gives their sources."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hvdtrain.strategy.optimizers import OPTIMIZERS
from hvdtrain.strategy.plan import FEATURE_BYTES
from hvdtrain.strategy.values import means_nothing
from hvdtrain.tuning.networks import SMALL_IMAGE
from hvdtrain.tuning.schedule import Stage, phases_of, significant, spans_of
from hvdtrain.tuning.survey import Survey

IMBALANCED = 3
_SMALL_IMAGE_MODELS = ("resnet8", "resnet20", "resnet18_cifar")
_PIXELS_A_BATCH = 256 * 224**2  # ResNet-50 in fp16 then fits in 16 GB
_SMALLEST_SLICE = 8  # batch norm needs at least this many images
_EPOCHS_FOR_RANDAUGMENT = 100
_IMAGES_FOR_THE_BACKBONE = 64
_IMAGES_FOR_A_STUDENTS_BACKBONE = 10_000  # it has learned photos of this kind already, and memorises a few labels
_BYTES_OF_FEATURES = 4 * 2048  # of one image, from the widest of our backbones


@dataclass(frozen=True)
class Machine:
    ranks: int
    is_gpu: bool
    has_fast_bf16: bool
    name: str  # the GPU's model, or the number of CPU cores


@dataclass(frozen=True)
class Recipe:
    given: dict[str, Any]  # the keys that are fixed, `model` among them
    data: Survey
    machine: Machine
    native_size: int = 224  # that the pretrained weights were trained at, or that the `fastnet` was designed for
    batch: int = 0  # the batch size of one slice
    epochs: float = 1  # approximate; a longer run gets more regularisation
    has_time_for_backbone: bool = True
    is_unattended: bool = False  # training starts at once, before anyone has read the table
    is_student: bool = False  # the pretrained weights learned a teacher's features

    @property
    def is_finetuning(self) -> bool:
        return not means_nothing(self.given.get("pretrained"))

    @property
    def is_fastnet(self) -> bool:
        return self.given["model"] == "fastnet" and not self.is_finetuning

    @property
    def keeps_features(self) -> bool:
        """Whether the run will compute the frozen backbone's features only once, as `training.frozen_features` does."""
        may_augment = self.given.get("every_phase", {}).keys() - {"sampling", "dropout", "drop_path"}
        is_plain = not (may_augment or self.given.keys() & {"teacher", "task"})
        return self.is_finetuning and is_plain and self.data.images * _BYTES_OF_FEATURES <= FEATURE_BYTES

    @property
    def head_steps(self) -> int:
        """The number of steps in which a head learns what frozen features can tell it."""
        return max(300, 5 * (self.data.images // self.global_batch))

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
        fewest = _IMAGES_FOR_A_STUDENTS_BACKBONE if self.is_student else _IMAGES_FOR_THE_BACKBONE
        return not self.is_finetuning or (self.has_time_for_backbone and self.data.images >= fewest)

    @property
    def evaluates(self) -> bool:
        return self.data.validation_images > 0 and self.given.get("eval", {}).get("enabled") is not False

    @property
    def useful_steps(self) -> int:
        """The number of steps after which fine-tuning mostly memorises the training images."""
        if not self.trains_backbone:
            return self.head_steps
        return max(200, 20 * (self.data.images // self.global_batch)) + self.head_steps * self.keeps_features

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
        if self.is_fastnet or (self.patch and not self.is_finetuning):
            return str(self.given.get("optimizer", "muon")).lower()
        is_resnet = self.given["model"].lower().startswith("resnet")
        return str(self.given.get("optimizer", "nesterov" if is_resnet and not self.is_finetuning else "adamw")).lower()

    def batch_for(self, samples: float, size: int) -> int:
        """Returns the batch size of a slice.

        The useful batch size grows with the number of samples that the run will see, not with the model's size."""
        fewest = 64 if self.machine.is_gpu or self.stride < 16 else 32
        if self.optimizer == "muon":  # its cost is the same for any batch
            fewest = 512 if self.machine.is_gpu else 128
        elif self.patch and self.is_finetuning and not self.machine.is_gpu:  # it is slow, and has no batch norm
            fewest = _SMALLEST_SLICE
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
        elif self.optimizer == "muon" and not self.is_finetuning:
            at_128 = 0.03 if self.is_fastnet else 0.01 if self._is_plain_convnet else 6e-3
        elif self._is_plain_convnet:
            at_128 = 1e-3 if self.is_finetuning else 3e-3
        else:
            at_128 = 4e-5 if self.is_finetuning else 5e-4
        return significant(at_128 * (self.global_batch / 128) ** 0.4)

    @property
    def head_rate(self) -> float:
        """A ViT's features are larger than a convolutional network's, so its head takes smaller steps."""
        return OPTIMIZERS[self.optimizer].head_rate / (10 if self.patch else 1)

    def _head_keys(self) -> dict[str, Any]:
        """A strong weight decay stops a ViT's head from memorising a small set, which most harms its rare classes."""
        if not (self.patch and self.optimizer == "adamw") or "weight_decay" in self.given:
            return {"freeze_backbone": True}
        return {"freeze_backbone": True, "weight_decay": significant(min(25_000 / self.data.images, 70), 1)}

    @property
    def crop_area(self) -> float:
        if self.keeps_pictures_whole:
            return 1
        if self.is_fastnet and self.data.side <= SMALL_IMAGE and self.epochs < 4:
            return 1  # resampling blurs small images, and a run this short gains nothing from crops
        of_photos = (2, 0.25, 0.7) if self.is_fastnet else (1.2, 0.08, 0.5)
        scale, least, most = (2.2, 0.4, 0.85) if self.data.side <= SMALL_IMAGE else of_photos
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
        warm_up = 0 if self.is_fastnet and self.optimizer == "muon" else 0.1 if self.is_finetuning else 0.2
        spans = spans_of(stages, steps, rate, self.head_rate, warm_up)
        phases = phases_of(spans, self.data.images, self.global_batch)
        shared: dict[str, Any] = {"batch_size": self.batch, "crop_area": self.crop_area}
        shared["flip"] = False if self.keeps_pictures_whole else "alternating"
        if self.is_fastnet and self.data.side <= SMALL_IMAGE and self.crop_area < 1:
            shared["crop_aspect"] = [1, 1]
        shared |= {"sampling": "balanced"} if self.balances else {}
        shared |= self.given.get("every_phase", {})
        for phase, (stage, *_) in zip(phases, spans, strict=True):
            phase |= {"image_size": stage.size, "data_dir": self.data.folder_for(stage.size)}
            phase |= self._head_keys() if stage.frozen else {}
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
        if self.optimizer == "muon" and not self.is_finetuning:
            keys["weight_decay"] = significant(min(max((5 if self.is_fastnet else 3) / (rate * steps), 0.005), 0.1), 1)
            keys |= {"decayed": "kernels", "momentum": 0.8 if self.is_fastnet else 0.9}
        elif OPTIMIZERS[self.optimizer].decouples_decay:
            keys["weight_decay"] = 0.01 if self.is_finetuning else 0.05
        else:  # weight decay x learning rate x steps is about the same in all of the shipped tables
            keys["weight_decay"] = significant(min(max(2 / (rate * steps), 5e-5), 5e-4), 1)
        keys |= {"layer_decay": 0.8} if self.patch and self.is_finetuning else {}
        keys |= {} if self._is_plain_convnet else {"clip_norm": 1}
        smooths = (self.is_finetuning or self.is_fastnet or self.epochs >= 20) and not self.given.get("task")
        keys |= {"label_smoothing": 0.2 if self.is_fastnet else 0.1} if smooths else {}
        if self.machine.is_gpu:
            return keys | {"loss_scale": "dynamic"}
        return keys | ({"precision": "bf16"} if self.machine.has_fast_bf16 else {})

    def _evaluation(self, every_epochs: float) -> dict[str, Any]:
        if not self.data.validation_images:
            return {"enabled": False}
        keys: dict[str, Any] = {"every_epochs": every_epochs}
        if not self.machine.is_gpu and self.batch < 64:  # a larger batch is no faster, and is slow to warm up
            keys["batch_size"] = 2 * self.batch
        # Choose the evaluation crop so that objects look as large as in our training crop, instead of the table's
        # default.
        if not (self.keeps_pictures_whole or "crop_area" in self.given.get("every_phase", {})):
            keys["crop_fraction"] = round(max(0.875, math.sqrt((1 + self.crop_area) / 2)), 3)
        # mAP already weights all classes equally.
        if self.data.imbalance >= IMBALANCED and not self.data.is_multi_label:
            keys["metric"] = "balanced_top1"
        return keys
