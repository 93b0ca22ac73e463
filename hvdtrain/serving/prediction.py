"""Classifies image files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.datasets.imagenet import display_name
from hvdtrain.datasets.images import UnreadableImage
from hvdtrain.engine import kernels
from hvdtrain.engine.learner import Weights
from hvdtrain.engine.network import Network
from hvdtrain.errors import InputError
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.registry import build_model
from hvdtrain.serving.cropping import cropper_for, map_by_shape
from hvdtrain.serving.preprocessing import shown_shape
from hvdtrain.tasks.classification import class_logits, probabilities_of


def predict(trained: Pretrained, files: Sequence[Path], top_k: int, batch_size: int) -> Iterator[dict[str, Any]]:
    """Yields a dict for each file, with its `predictions`, or with an `error` if the file cannot be read."""
    if not trained.spec.takes_images:
        raise InputError(f"{trained.source}: this model takes vectors, not images.")
    trained.require_classes()
    model = build_model(trained.spec)
    kernels.install(model, trained.spec.name)
    network = Network(model, trained.spec)
    weights = Weights.of(network, trained.tensors)
    view = trained.view
    crop = cropper_for(trained)

    @tf.function(input_signature=[tf.TensorSpec([None, *shown_shape(view)], tf.uint8)], autograph=False)
    def classify(images: tf.Tensor) -> tf.Tensor:
        logits = network.logits(images, *weights, view.flip_average)
        return probabilities_of(class_logits(logits), trained.spec.multi_label)

    for start in range(0, len(files), batch_size):
        results: list[dict[str, Any]] = [{"file": str(file)} for file in files[start : start + batch_size]]
        images = []
        for result in results:
            try:
                images.append(crop(Path(result["file"]).read_bytes()))
            except (OSError, UnreadableImage) as error:
                result["error"] = getattr(error, "strerror", None) or str(error)
        readable = (result for result in results if "error" not in result)
        for result, row in zip(readable, map_by_shape(classify, images, trained.spec.classes), strict=True):
            result["predictions"] = _top(row, trained, top_k)
        yield from results


def _top(probabilities: np.ndarray, trained: Pretrained, count: int) -> list[dict[str, Any]]:
    if not np.isfinite(probabilities).all():
        raise InputError(f"{trained.source}: the model's outputs are NaN. Choose an earlier --checkpoint.")
    names = trained.spec.class_names
    if trained.spec.multi_label:  # list at least every class that is predicted present
        count = max(count, int(np.sum(probabilities > 0.5)))
    return [
        {
            "label": label,
            "name": names[label],
            "probability": float(probabilities[label]),
            "display_name": display_name(names[label]),
        }
        for label in np.argsort(-probabilities, kind="stable")[:count].tolist()
    ]
