"""Chooses the network that a budget affords, before any model is built.

The choice rests on a count of floating-point operations, so it is rough. The run's length comes later, from timing the
real step."""

import math
import time
from typing import Any, NamedTuple

from hvdtrain.tuning.survey import Survey

SMALL_IMAGE = 64  # the largest side, in pixels, of an image that counts as small
_IMAGES_FOR_RESNET50 = 100_000
# The operations for each image from which these weights are chosen: a forward pass of the small DINOv2 at 84 px,
# and one of the larger at 224 px.
_WEIGHTS = {0: "timm/resnet18.a1_in1k", 1.7e9: "facebook/dinov2-small", 50e9: "facebook/dinov2-base"}


class Design(NamedTuple):
    """A `fastnet`, and the image size at which it ends its training."""

    size: int
    widths: tuple[int, ...]
    depth: int = 2

    def options(self, classes: int) -> dict[str, Any]:
        """Returns the `model_options`. With many classes, the last stage is widened to tell them apart."""
        last = max(self.widths[-1], min(2 ** math.ceil(math.log2(classes)), 512))
        return {"widths": [*self.widths[:-1], last], "depth": self.depth}


# By the operations of the run from which each design is chosen. Those above 1e14 are extrapolated, not measured.
_FOR_SMALL_IMAGES = {
    0: Design(32, (32, 64)),
    2e12: Design(32, (64, 128)),
    1.2e13: Design(48, (64, 128, 128)),
    1.2e14: Design(64, (64, 256, 256)),
    1e15: Design(64, (128, 384, 512), depth=3),
}
_FOR_PHOTOS = {
    0: Design(48, (32, 64)),
    1.5e12: Design(64, (32, 64, 128)),
    8e12: Design(96, (32, 64, 128)),
    2e13: Design(128, (32, 64, 128, 128)),
    1.5e14: Design(128, (64, 128, 256, 256)),
    1e15: Design(160, (64, 128, 256, 512), depth=3),
    4e15: Design(224, (64, 128, 256, 512, 512), depth=3),
}


def affordable_design(data: Survey, operations: float) -> Design:
    """Returns the largest design that a run of this many operations repays, and that the images have the pixels for."""
    designs = _FOR_SMALL_IMAGES if data.side <= SMALL_IMAGE else _FOR_PHOTOS
    return [it for least, it in designs.items() if least <= operations and it.size <= max(64, 2 * data.side)][-1]


def default_model(data: Survey, is_gpu: bool) -> str:
    """ResNet-50 keeps the sets of ImageNet's kind, where it is proven and `fastnet` is not."""
    return "resnet50" if is_gpu and data.side > SMALL_IMAGE and data.images >= _IMAGES_FOR_RESNET50 else "fastnet"


def default_weights(data: Survey, operations: float) -> str:
    """Returns the best pretrained weights that this many operations can pass every image through."""
    return _WEIGHTS[max(it for it in _WEIGHTS if it * (data.images + data.validation_images) <= operations)]


def operations_a_second(is_gpu: bool, precision: str) -> float:
    """Estimates the speed at which this rank trains, by timing one convolution."""
    import tensorflow as tf

    dtype = {"fp32": tf.float32, "fp16": tf.float16, "bf16": tf.bfloat16}[precision]
    images = tf.ones((2048 if is_gpu else 32, 16, 16, 128), dtype)
    kernel = tf.ones((3, 3, 128, 128), dtype)
    times = []
    for _ in range(5):
        started = time.perf_counter()
        tf.nn.conv2d(images, kernel, 1, "SAME")[0, 0, 0, 0].numpy()
        times.append(time.perf_counter() - started)
    # The rest of a step gains less than a convolution does from half precision.
    efficiency = 0.65 if precision == "fp32" else 0.35
    return efficiency * 2 * images.shape[:3].num_elements() * kernel.shape.num_elements() / min(times)
