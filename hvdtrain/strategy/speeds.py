"""The schema of the file in which `hvdtrain bench` stores its measurements."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from hvdtrain.errors import InputError
from hvdtrain.strategy.loading import MAX_TABLE_BYTES
from hvdtrain.text_files import read_text


class PhaseSpeed(BaseModel):
    """One phase's measurements. Times are in seconds per step."""

    phase: int
    image_size: tuple[int, int]
    global_batch: PositiveInt
    freeze_backbone: bool
    patch_dropout: float = 0
    input: PositiveFloat
    compute: PositiveFloat
    allreduce: float
    together: PositiveFloat
    images_per_second: float
    bottleneck: str


class Speeds(BaseModel):
    format: Literal[1] = 1
    model: str
    world_size: PositiveInt
    # A file without these four fields can be used to predict only the rank count that it was measured on.
    hosts: PositiveInt | None = None
    slices: PositiveInt | None = None
    buckets: PositiveInt | None = None
    allreduce_bytes: PositiveInt | None = None
    as_ranks: PositiveInt | None = None  # set if one process simulated one rank of a job with this many ranks
    precision: str
    xla: bool
    train_images: PositiveInt
    startup_seconds: float
    eval_seconds: float
    phases: list[PhaseSpeed]


def read_speeds(path: Path) -> Speeds:
    try:
        return Speeds.model_validate_json(read_text(path, MAX_TABLE_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
        raise InputError(f"{path}: is not the output of `hvdtrain bench --json`: {cause}.") from None
