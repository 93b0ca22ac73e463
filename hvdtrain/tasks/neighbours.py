"""Scores a model's features without a classifier: the nearest labelled training images vote (Wu et al. 2018)."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.compiling import compiled, graph
from hvdtrain.datasets.class_matching import LabelMap
from hvdtrain.datasets.shards.splits import Split
from hvdtrain.engine.learner import Weights
from hvdtrain.engine.network import Network
from hvdtrain.input.evaluation_batches import EvaluationSet, PlannedBatch
from hvdtrain.metrics.findings import Scores
from hvdtrain.tasks.evaluation import Evaluator, UserMetric

_MOST_VOTERS = 20_000
_TEMPERATURE = 0.07
_DOUBT = 1e-3  # the share of the votes that is spread over all classes, to keep the loss finite


class NeighbourEvaluator(Evaluator):
    """The network's head must be a segment of its own."""

    def __init__(
        self,
        network: Network,
        data: EvaluationSet,
        cluster: Cluster,
        xla: bool,
        label_map: LabelMap | None,
        metrics: Sequence[UserMetric],
        labelled: Split,
        labelled_map: LabelMap | None,
        neighbours: int,
    ) -> None:
        super().__init__(network, data, cluster, xla, label_map, metrics)
        self._voters = EvaluationSet(labelled, data.view, data.batch_size)
        self._batches = [batch for batch in self._voters.batches if batch.indices[0] < _MOST_VOTERS]
        labels = labelled.labels[np.concatenate([batch.indices for batch in self._batches])]
        self._labels = labelled_map.outputs[labels] if labelled_map else labels
        self._neighbours = min(neighbours, len(labels))
        width = network.segments[-1].input_shape[-1]
        self._bank = tf.Variable(tf.zeros((len(labels), width)), trainable=False)
        self._embed = compiled(self._features, "voters") if xla else graph(self._features)

    def evaluate(
        self,
        weights: Weights,
        wants_to_stop: Callable[[], bool] = lambda: False,
        batches: list[PlannedBatch] | None = None,
    ) -> Scores | None:
        cluster = self._cluster
        flats = tf.nest.map_structure(tf.convert_to_tensor, weights)
        own = []
        for batch in self._voters.read(
            self._batches[cluster.rank :: cluster.size], cluster.device.cores, cluster.device.name
        ):
            own.append(self._embed(flats, batch.inputs).numpy())
            cluster.pulse.tick()
        shares = cluster.allgather(own)
        in_order = [shares[turn % cluster.size][turn // cluster.size] for turn in range(len(self._batches))]
        self._bank.assign(np.concatenate(in_order))
        return super().evaluate(weights, wants_to_stop, batches)

    def _features(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        network = self._network
        features = tf.cast(network.of_normalised(network.normalise(inputs), *weights, stop=-1), tf.float32)
        return tf.math.l2_normalize(tf.reduce_mean(features, list(range(1, features.shape.rank - 1))), axis=1)

    def _logits(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        classes = self._network.spec.classes
        similarities = tf.matmul(self._features(weights, inputs), self._bank, transpose_b=True)
        nearest = tf.math.top_k(similarities, self._neighbours)
        ballots = tf.one_hot(tf.gather(self._labels, nearest.indices), classes)
        votes = tf.einsum("ik,ikc->ic", tf.nn.softmax(nearest.values / _TEMPERATURE), ballots)
        return tf.math.log((1 - _DOUBT) * votes + _DOUBT / classes)
