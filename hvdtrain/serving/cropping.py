"""Turns image files into batches for a trained model, cropped as in its evaluation."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvdtrain.compiling import graph
from hvdtrain.datasets.images import decode_rgb
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.serving.preprocessing import as_evaluated


def cropper_for(trained: Pretrained) -> Callable[[bytes], np.ndarray]:
    """Returns a function from a file's contents to the pixels that the model should see."""
    fit = graph(lambda image: as_evaluated(trained.view, image), [tf.TensorSpec([None, None, 3], tf.uint8)])

    def crop(content: bytes) -> np.ndarray:
        with tf.device("/CPU:0"):
            return fit(decode_rgb(content, trained.spec.white)).numpy()

    return crop


def map_by_shape(model: Callable[[np.ndarray], np.ndarray], images: Sequence[np.ndarray], width: int) -> np.ndarray:
    """Returns the model's row of `width` numbers for each image.

    With `crop: rect` the images differ in shape, so each shape is a batch of its own."""
    places_by_shape = defaultdict(list)
    for place, image in enumerate(images):
        places_by_shape[image.shape].append(place)
    rows = np.empty((len(images), width), np.float32)
    for places in places_by_shape.values():
        rows[places] = model(np.stack([images[place] for place in places]))
    return rows
