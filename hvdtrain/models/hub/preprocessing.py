"""Parses how timm and transformers normalise and crop a model's images. Unknown keys are rejected."""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from hvdtrain.errors import InputError
from hvdtrain.models.spec import Normalisation
from hvdtrain.strategy import values as v
from hvdtrain.strategy.table import View

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_BILINEAR = 2  # as Pillow numbers its filters
_BICUBIC = 3
_CONVNEXT_SQUASHES_FROM = 384  # transformers' processor for ConvNeXt and ResNet crops only below this size

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENETS = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_CLIPS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_CROPS = {"do_center_crop": True, "crop_size": 224}
# The default that each transformers image processor uses for a key that its file omits.
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {**_HALVES, "size": 224, "resample": _BILINEAR, "default_to_square": True},
    "DeiT": {**_HALVES, **_CROPS, "size": 256, "resample": _BICUBIC, "default_to_square": True},
    "ConvNext": {**_HALVES, "size": 384, "resample": _BICUBIC},
    "MobileNetV2": {**_HALVES, **_CROPS, "size": 256, "resample": _BILINEAR},
    "Bit": {**_CLIPS, **_CROPS, "size": 224, "resample": _BICUBIC},
    "CLIP": {**_CLIPS, **_CROPS, "size": 224, "resample": _BICUBIC},
}
_PROCESSOR_OF_TYPE = {
    "vit": "ViT",
    "dinov2": "Bit",
    "resnet": "ConvNext",
    "convnext": "ConvNext",
    "mobilenet_v2": "MobileNetV2",
}
# The processor settings that each model type's publisher ships with its 224 px models. ViT is missing because its
# publishers use different settings.
PUBLISHED_PROCESSORS: dict[str, dict[str, Any]] = {
    "dinov2": {**_IMAGENETS, "size": 256},
    "resnet": {**_IMAGENETS, "size": 224},
    "convnext": {**_IMAGENETS, "size": 224},
    "mobilenet_v2": _HALVES,
}
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
# These keys are ignored: they say how pixels are stored or passed, or concern segmentation masks.
_HARMLESS_IN_PROCESSOR = """
    do_convert_rgb data_format input_data_format device return_tensors disable_grouping processor_class
    _processor_class _valid_processor_keys do_reduce_labels reduce_labels pad_size
""".split()  # noqa: SIM905


def scaled_side(side: int, crop_fraction: float) -> int:
    """Returns the whole number of pixels to resize to before `side` pixels are cropped.

    It leaves an even margin, because timm and transformers halve an odd one differently."""
    return side + 2 * round((side / crop_fraction - side) / 2)


class TimmPreprocessing(BaseModel):
    """The keys of timm's `pretrained_cfg`. The defaults are torchvision's."""

    mean: v.PerChannel[v.Number] = IMAGENET_MEAN
    std: v.PerChannel[v.Positive] = IMAGENET_STD
    input_size: tuple[Literal[3], v.Side, v.Side] = (3, 224, 224)
    crop_pct: v.Share = 0.875
    crop_mode: Literal["center", "squash"] = "center"
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    def normalisation(self) -> Normalisation:
        return Normalisation(tuple(255 * it for it in self.mean), tuple(255 * it for it in self.std))

    def view(self) -> View:
        size = self.input_size[1:]
        crop: Literal["snapped", "squash"] = "snapped" if self.crop_mode == "center" else "squash"
        fraction = min(size) / scaled_side(min(size), self.crop_pct)
        return View(image_size=size, crop=crop, crop_fraction=fraction, interpolation=self.interpolation)


class _Size(BaseModel):
    model_config = ConfigDict(extra="forbid")

    shortest_edge: v.Side | None = None
    height: v.Side | None = None
    width: v.Side | None = None

    def sides(self) -> tuple[int, int]:
        if self.height and self.width and not self.shortest_edge:
            return self.height, self.width
        if self.shortest_edge and not (self.height or self.width):
            return self.shortest_edge, self.shortest_edge
        raise InputError(
            "its preprocessor_config.json has a size with neither shortest_edge nor height and width alone."
        )


class Processor(BaseModel):
    """The keys of transformers' preprocessor_config.json."""

    model_config = ConfigDict(extra="forbid")

    kind: str = Field(alias="image_processor_type")
    image_mean: v.PerChannel[v.Number]
    image_std: v.PerChannel[v.Positive]
    do_normalize: bool = True
    do_rescale: bool = True
    rescale_factor: v.Positive = 1 / 255
    do_resize: Literal[True] = True
    do_pad: Literal[False] = False
    resample: Literal[2, 3]
    size: v.Side | _Size
    default_to_square: bool = False  # whether a single `size` gives both sides, or only the shorter side
    do_center_crop: bool = False
    crop_size: v.Side | _Size | None = None
    crop_pct: v.Share = 0.875  # only ConvNeXt's processor reads it

    @classmethod
    def from_json(cls, values: Mapping[str, Any], model_type: str) -> Self:
        named = next((values[key] for key in _TYPE_KEYS if values.get(key)), _PROCESSOR_OF_TYPE[model_type])
        kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(named))
        if kind not in _PROCESSOR_DEFAULTS:
            raise InputError(
                f"its preprocessor_config.json is for {named!r:.80}, and hvdtrain follows the processors of "
                f"{', '.join(_PROCESSOR_DEFAULTS)}."
            )
        passed_over = (*_TYPE_KEYS, *_HARMLESS_IN_PROCESSOR)
        stated = {key: it for key, it in values.items() if it is not None and key not in passed_over}
        return cls.model_validate(_PROCESSOR_DEFAULTS[kind] | stated | {"image_processor_type": kind})

    @field_validator("size", "crop_size", mode="before")
    @classmethod
    def _without_unset_sides(cls, size: Any) -> Any:
        if isinstance(size, list) and len(size) == 2:
            return {"height": size[0], "width": size[1]}
        return {key: side for key, side in size.items() if side is not None} if isinstance(size, dict) else size

    def normalisation(self) -> Normalisation:
        scale = round(1 / self.rescale_factor, 6) if self.do_rescale else 1
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        return Normalisation(tuple(scale * it for it in mean), tuple(scale * it for it in std))

    def view(self) -> View:
        scaled = _sides(self.size)
        size = _sides(self.crop_size) if self.do_center_crop and self.crop_size else scaled
        keeps_aspect = bool(self.size.shortest_edge) if isinstance(self.size, _Size) else not self.default_to_square
        fraction = size[0] / scaled[0]
        if fraction > 1 or size[0] * scaled[1] != size[1] * scaled[0] or (self.kind == "ConvNext" and fraction < 1):
            raise InputError(
                f"its preprocessor_config.json has crop_size {size} and size {scaled}, which hvdtrain cannot follow: "
                "it takes a crop of the size's shape, within it."
            )
        crop: Literal["center", "snapped", "squash"] = "squash"
        if self.kind == "ConvNext":
            if size[0] < _CONVNEXT_SQUASHES_FROM:
                crop = "snapped"
                fraction = size[0] / int(size[0] / self.crop_pct)
        elif keeps_aspect:
            crop = "snapped" if self.do_center_crop else "center"
        kernel: Literal["bicubic", "bilinear"] = "bicubic" if self.resample == _BICUBIC else "bilinear"
        return View(image_size=size, crop=crop, crop_fraction=fraction, interpolation=kernel)


def _sides(size: int | _Size) -> tuple[int, int]:
    return size.sides() if isinstance(size, _Size) else (size, size)
