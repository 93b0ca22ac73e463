"""Reproduces a run's evaluation crop inside an exported graph, and describes the crop for the model's callers."""

import functools
import json
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.datasets.imagenet import display_name
from hvdtrain.input.views import RECT_ASPECTS, crop_and_resize, output_sizes
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.strategy.table import View

PREPROCESSING_FILE = "preprocessing.json"
_FORMAT_VERSION = 1
_EXTENDED_VERSION = 2  # adds `rectangles` and `white`, which a reader must not ignore


def shown_sizes(view: View) -> list[tuple[int, int]]:
    """Returns the heights and widths of the model's inputs: one for each aspect ratio with `rect`, otherwise one."""
    aspects = RECT_ASPECTS if view.crop == "rect" else np.ones(1)
    pictures = np.stack([np.ones_like(aspects), aspects], axis=1)
    return [(height, width) for height, width in output_sizes(view, pictures).tolist()]


def shown_shape(view: View) -> tuple[int | None, ...]:
    return (None, None, 3) if view.crop == "rect" else (*view.image_size, 3)


def as_evaluated(view: View, image: tf.Tensor) -> tf.Tensor:
    """Crops and scales one uint8 picture inside a graph, to the size that evaluation gives it."""
    if view.crop != "rect":
        return crop_and_resize(view, image, view.image_size)
    height, width = tf.unstack(tf.cast(tf.shape(image)[:2], tf.float64))
    nearest = tf.argmin(tf.abs(tf.math.log(width / height / RECT_ASPECTS)), output_type=tf.int32)
    crops = [functools.partial(crop_and_resize, view, image, size) for size in shown_sizes(view)]
    return tf.ensure_shape(tf.switch_case(nearest, crops), shown_shape(view))


def preprocessing_text(trained: Pretrained, signature: dict[str, Any]) -> str:
    """Returns the text of preprocessing.json. `signature` holds the keys that describe the model's input and output.

    It does not mention flip averaging, which the exported model does itself."""
    view = trained.view
    spec = trained.spec
    crop = view.model_dump(mode="json", exclude={"flip_average"}) if spec.takes_images else {}
    if crop.get("crop") == "rect":
        pairs = zip(RECT_ASPECTS.tolist(), shown_sizes(view), strict=True)
        crop["rectangles"] = [{"aspect": aspect, "image_size": size} for aspect, size in pairs]
    if spec.white:
        crop["white"] = spec.white
    document = {
        "format": _EXTENDED_VERSION if crop.keys() & {"rectangles", "white"} else _FORMAT_VERSION,
        **signature,
        **crop,
        "multi_label": spec.multi_label,
        "class_names": spec.class_names,
        "display_names": [display_name(name) for name in spec.class_names],
    }
    return json.dumps(document, indent=1) + "\n"
