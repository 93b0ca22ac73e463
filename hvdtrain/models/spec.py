"""The model's specification: everything needed to rebuild a run's model and to prepare its inputs."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Normalisation:
    """The mean and standard deviation of 0-255 RGB pixels. With `bgr`, the channels are reversed after normalising."""

    mean: tuple[float, ...] = (121, 115, 100)
    std: tuple[float, ...] = (70, 68, 71)
    bgr: bool = False


@dataclass(frozen=True)
class ModelSpec:
    name: str
    class_names: tuple[str, ...]
    input_shape: tuple[int | None, ...] = (None, None, 3)  # one sample; a side is None if it varies in the table
    normalisation: Normalisation = Normalisation()
    options: dict[str, Any] = field(default_factory=dict)
    embedding: int | None = None
    blur_pool: bool = False
    bn_momentum: float | None = None
    bn_epsilon: float | None = None
    multi_label: bool = False  # each output is an independent yes or no, and labels are rows of 0 and 1
    white: int | None = None  # the pixel value of white in the training images, if they had more than 8 bits
    resizes_for_teacher: bool = False  # False in runs of release 0.1, whose teacher got the student's image size
    projection: int | None = None  # the width of the features that the head predicts, in place of classes

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def takes_images(self) -> bool:
        return len(self.input_shape) == 3

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (self.classes,) if self.multi_label else ()

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of what one training image should give."""
        return (self.projection,) if self.projection else self.label_shape

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ModelSpec":
        stored = values["normalisation"]
        typed: dict[str, Any] = {
            "class_names": tuple(values["class_names"]),
            "input_shape": tuple(values["input_shape"]),
            "normalisation": Normalisation(tuple(stored["mean"]), tuple(stored["std"]), stored["bgr"]),
        }
        return cls(**(values | typed))
