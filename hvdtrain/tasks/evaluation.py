"""Scores a model, counting every image once on any number of ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.connect import Cluster
from hvdtrain.compiling import compiled
from hvdtrain.datasets.class_matching import LabelMap
from hvdtrain.engine.learner import Weights
from hvdtrain.engine.network import Network
from hvdtrain.errors import InputError
from hvdtrain.input.evaluation_batches import EvaluationSet, PlannedBatch
from hvdtrain.metrics.findings import Scores
from hvdtrain.metrics.multi_label import MultiLabelScores, score_multi_label
from hvdtrain.metrics.single_label import NO_ANSWER, SingleLabelScores
from hvdtrain.strategy import user_code
from hvdtrain.tasks.classification import class_logits, cross_entropy, label_ranks, probabilities_of

_BATCHES_BETWEEN_STOP_CHECKS = 4
_SCORE_COLUMNS = 4  # a single-label row holds the loss, label rank, prediction and confidence, then any logits

_Result = tuple[np.ndarray, np.ndarray, np.ndarray]  # a batch's indices, labels and rows from `_score`


def gather_results(cluster: Cluster, own: list[_Result]) -> np.ndarray:
    """Returns one row for each image of all ranks, in the order of the set. All ranks must call it."""
    shares = cluster.allgather([np.column_stack(result) for result in own])
    everyone = np.vstack([rows for share in shares for rows in share])
    return everyone[np.argsort(everyone[:, 0])]


class UserMetric:
    """The user's `f(labels, probabilities)`, on NumPy arrays of the whole evaluation set."""

    def __init__(self, name: str) -> None:
        self._full_name = name
        self._function = user_code.load(name, "metric")
        self.name = user_code.short_name(name)

    def __call__(self, labels: np.ndarray, probabilities: np.ndarray) -> float | None:
        """Returns None in place of NaN or infinity, which JSON lacks."""
        with user_code.blaming("metric", self._full_name):
            value = np.asarray(self._function(labels.copy(), probabilities.copy()))
        if value.shape or value.dtype.kind not in "fiub":
            raise InputError(f"metric {self._full_name}: returned {value.tolist()!r:.60}. It should return one number.")
        return float(value) if np.isfinite(value) else None


class _Answers:
    """A rank's multi-label results, in preallocated arrays that take 5 bytes for each image and class.

    Concatenating the batches at the end would need twice as much memory."""

    def __init__(self, images: int, classes: int) -> None:
        self.indices = np.empty(images, int)
        self.targets = np.empty((images, classes), bool)
        self.rows = np.empty((images, 2 + classes), np.float32)
        self._filled = 0

    def add(self, indices: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> None:
        places = slice(self._filled, self._filled + len(indices))
        self.indices[places] = indices
        self.targets[places] = labels
        self.rows[places] = np.asarray(rows)[: len(indices)]
        self._filled = places.stop


class Evaluator:
    def __init__(
        self,
        network: Network,
        data: EvaluationSet,
        cluster: Cluster,
        xla: bool,
        label_map: LabelMap | None = None,
        metrics: Sequence[UserMetric] = (),
    ) -> None:
        """`label_map` maps the data's classes to the model's classes, if they differ."""
        self.data = data
        self.label_map = label_map
        self._network = network
        self._cluster = cluster
        self._xla = xla
        self._metrics = metrics
        self._competing = label_map.competing if label_map else None
        any_batch = tf.TensorSpec([None, *network.spec.input_shape], network.input_dtype)
        flats = Weights(
            [tf.TensorSpec([segment.weights.size]) for segment in network.segments],
            [tf.TensorSpec([segment.statistics.size]) for segment in network.segments],
        )
        signature = [flats, any_batch, tf.TensorSpec([None, *network.spec.label_shape], tf.int32)]
        self._function = (
            compiled(self._score, "scores") if xla else tf.function(self._score, signature, autograph=False)
        )

    @property
    def subset_field(self) -> dict[str, str]:
        """The `subset` field for the scores, if the test set limits the model to a subset of its classes."""
        return {"subset": self.label_map.subset} if self.label_map and self.label_map.subset else {}

    def warm_up(self, weights: Weights) -> None:
        own = self.data.batches[self._cluster.rank :: self._cluster.size]
        for shape in {batch.sample_shape for batch in own}:
            size = max(len(batch.indices) for batch in own if batch.sample_shape == shape)
            inputs = tf.zeros((size, *shape), self._network.input_dtype)
            self._run(weights, inputs, np.zeros((size, *self._network.spec.label_shape), np.int32)).numpy()
            self._cluster.pulse.tick()

    def evaluate(
        self,
        weights: Weights,
        wants_to_stop: Callable[[], bool] = lambda: False,
        batches: list[PlannedBatch] | None = None,
    ) -> Scores | None:
        """Returns the scores, or None if any rank wanted to stop before the end. All ranks must call it.

        Pass `batches` to score only those batches of the set."""
        cluster = self._cluster
        planned = batches or self.data.batches
        own = planned[cluster.rank :: cluster.size]
        results: list[_Result] = []
        spec = self._network.spec
        answers = _Answers(sum(len(it.indices) for it in own), spec.classes) if spec.multi_label else None
        reading = self.data.read(own, cluster.device.cores, cluster.device.name)
        for turn in range(math.ceil(len(planned) / cluster.size)):
            if turn % _BATCHES_BETWEEN_STOP_CHECKS == 0 and cluster.any_rank(wants_to_stop()):
                return None
            if batch := next(reading, None):
                labels = self._as_models(batch.labels)
                results.append((batch.indices, labels, self._run(weights, batch.inputs, labels)))
            if answers and len(results) > 1:  # the device works on the latest batch meanwhile
                answers.add(*results.pop(0))
            cluster.pulse.tick()
        if answers:
            for result in results:
                answers.add(*result)
            return self._multi_label_scores(answers, planned)
        unpadded = [(indices, labels, np.asarray(rows)[: len(labels)]) for indices, labels, rows in results]
        return self._single_label_scores(unpadded, planned)

    def _single_label_scores(self, own: list[_Result], planned: list[PlannedBatch]) -> SingleLabelScores:
        scores = [(indices, labels, rows[:, :_SCORE_COLUMNS]) for indices, labels, rows in own]
        indices, labels, losses, ranks, answers, confidences = gather_results(self._cluster, scores).T
        _check_each_once(indices, planned)
        predictions = np.where(np.isfinite(ranks), answers, 0).astype(int)
        if self._competing is not None:
            predictions = self._competing[predictions]
        predictions = np.where(np.isfinite(ranks), predictions, NO_ANSWER)
        extra = self._user_metrics([(indices, labels, rows[:, _SCORE_COLUMNS:]) for indices, labels, rows in own])
        return SingleLabelScores(labels.astype(int), losses, ranks, predictions, confidences, extra)

    def _multi_label_scores(self, own: _Answers, planned: list[PlannedBatch]) -> MultiLabelScores:
        cluster = self._cluster
        rows = own.rows
        scores = score_multi_label(
            own.indices, own.targets, rows[:, 0], rows[:, 1], rows[:, 2:], cluster.allgather, cluster.allreduce_array
        )
        _check_each_once(scores.images.indices, planned)
        return replace(scores, user_metrics=self._user_metrics([(own.indices, own.targets, rows[:, 2:])]))

    def _user_metrics(self, own: list[_Result]) -> dict[str, float | None]:
        """Runs the user's metrics on rank 0, so that all ranks get the same values. The rows of `own` are logits."""
        if not self._metrics:
            return {}
        everyone = [result for results in self._cluster.allgather(own) for result in results]
        values = None
        if self._cluster.rank == 0:
            indices, labels, logits = map(np.concatenate, zip(*everyone, strict=True))
            order = np.argsort(indices)
            spec = self._network.spec
            probabilities = np.zeros((len(order), spec.classes), np.float32)
            columns = slice(None) if self._competing is None else self._competing
            with tf.device("/CPU:0"):
                probabilities[:, columns] = probabilities_of(logits[order], spec.multi_label)
            values = {metric.name: metric(labels[order].astype(np.int64), probabilities) for metric in self._metrics}
        return self._cluster.broadcast(values)

    def _as_models(self, labels: np.ndarray) -> np.ndarray:
        """Converts the data's labels to the model's class order and label format."""
        spec = self._network.spec
        if self.label_map is None:
            return labels
        if not spec.multi_label:
            return self.label_map.outputs[labels]
        images, classes = labels.nonzero() if labels.ndim == 2 else (np.arange(len(labels)), labels)
        rows = np.zeros((len(labels), spec.classes), np.int8)
        rows[images, self.label_map.outputs[classes]] = 1
        return rows

    def _run(self, weights: Weights, inputs: tf.Tensor, labels: np.ndarray) -> tf.Tensor:
        if self._competing is not None:
            labels = np.searchsorted(self._competing, labels)
        if self._xla and (missing := self.data.batch_size - len(labels)):  # padding is cheaper than compiling
            inputs = tf.pad(inputs, [[0, missing]] + [[0, 0]] * (inputs.shape.rank - 1))
            labels = np.pad(labels, [(0, missing)] + [(0, 0)] * (labels.ndim - 1))
        flats = tf.nest.map_structure(tf.convert_to_tensor, weights)
        return self._function(flats, inputs, tf.constant(labels, tf.int32))

    def _logits(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        return class_logits(self._network.logits(inputs, *weights, self.data.view.flip_average))

    def _score(self, weights: Weights, inputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        logits = self._logits(weights, inputs)
        if self._competing is not None:
            logits = tf.gather(logits, self._competing, axis=1)
        scores = [cross_entropy(logits, labels), label_ranks(logits, labels)]
        if self._network.spec.multi_label:
            return tf.concat([tf.stack(scores, axis=1), logits], axis=1)
        answers = tf.cast(tf.argmax(logits, axis=1), tf.float32), tf.reduce_max(tf.nn.softmax(logits), axis=1)
        columns = tf.stack([*scores, *answers], axis=1)
        return tf.concat([columns, logits], axis=1) if self._metrics else columns


def _check_each_once(ascending: np.ndarray, planned: list[PlannedBatch]) -> None:
    expected = np.concatenate([batch.indices for batch in planned])
    if not np.array_equal(ascending, np.sort(expected)):
        raise RuntimeError(f"evaluation did not see each of the {len(expected)} images exactly once")
