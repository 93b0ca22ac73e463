"""Runs a trained model up to its features, with the batches shared among the ranks."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.devices import Device
from hvdtrain.compiling import compiled, graph
from hvdtrain.engine import kernels
from hvdtrain.engine.learner import Weights
from hvdtrain.engine.network import Network
from hvdtrain.errors import InputError
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.registry import feature_model
from hvdtrain.models.tensors import tensors_of

Batch = TypeVar("Batch")
Loaded = TypeVar("Loaded")
Result = TypeVar("Result")


class FeatureExtractor:
    """Maps uint8 images to the features that a model's classifier would get."""

    def __init__(self, trained: Pretrained, device: Device, batch_size: int, precision: str = "fp32") -> None:
        view = trained.view
        if not trained.spec.takes_images:
            raise InputError(f"{trained.source}: this model takes vectors, not images.")
        spec = replace(trained.spec, input_shape=(None, None, 3) if view.crop == "rect" else (*view.image_size, 3))
        model = replace(trained, spec=spec).model(precision)
        kernels.install(model, spec.name, device, device.is_gpu)
        if (backbone := feature_model(model, spec)) is None:
            raise InputError(f"{trained.source}: its classifier is nested, so its features cannot be read.")
        network = Network(backbone, spec)
        weights = Weights.of(network, tensors_of(backbone))

        def features(images: tf.Tensor) -> tf.Tensor:
            return tf.cast(network.logits(images, *weights), tf.float32)

        self.width = network.output_size
        self._source = trained.source
        self._padded_size = batch_size if device.is_gpu else 0  # padding is cheaper than compiling again
        signature = [tf.TensorSpec([None, *spec.input_shape], tf.uint8)]
        self._function = compiled(features, "features") if device.is_gpu else graph(features, signature)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        padded = np.pad(images, [(0, max(0, self._padded_size - len(images))), (0, 0), (0, 0), (0, 0)])
        features = self._function(tf.constant(padded)).numpy()[: len(images)]
        if not np.isfinite(features).all():
            raise InputError(f"{self._source}: the model's features are NaN. Choose other weights, or fp32.")
        return features


def map_batches(
    cluster: Cluster, batches: Sequence[Batch], load: Callable[[Batch], Loaded], compute: Callable[[Loaded], Result]
) -> Iterator[Result]:
    """Yields each batch's result in order, on every rank. All ranks must call it.

    The ranks take turns at the batches. Threads run `load` a few batches ahead, so memory does not grow with them."""
    with ThreadPoolExecutor(cluster.device.cores, "decode") as pool:
        loading = (pool.submit(load, batch) for batch in batches[cluster.rank :: cluster.size])
        ahead = deque(itertools.islice(loading, cluster.device.cores))
        for _ in range(0, len(batches), cluster.size):
            ahead.extend(itertools.islice(loading, 1))
            own = [compute(ahead.popleft().result())] if ahead else []
            cluster.pulse.tick()
            yield from itertools.chain(*cluster.allgather(own))


def unit_length(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
