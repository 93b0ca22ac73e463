"""Wraps a Keras model as a chain of segments, each a pure function of its inputs and a flat vector of weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.engine.buckets import Layout, cut_model, join
from hvdtrain.errors import InputError
from hvdtrain.models.residual import HEAD_DROPOUT
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.structure import block_numbers, hidden_kernels, is_kernel
from hvdtrain.models.tensors import head_of, named_variables, walk

_NORMALISATION_LAYERS = (
    keras.layers.BatchNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
)


@dataclass(frozen=True)
class WeightGroups:
    """How the optimizer treats each weight, by the weight's name."""

    undecayed: frozenset[str] = frozenset()
    rate_factors: dict[str, float] = field(default_factory=dict)  # empty if all weights use the full learning rate
    hidden: frozenset[str] = frozenset()  # the kernels that Muon orthogonalises

    @classmethod
    def of(cls, model: keras.Model, decayed: str, layer_decay: float) -> "WeightGroups":
        variables = named_variables(model)
        norms = {id(w) for _, layer in walk(model) if isinstance(layer, _NORMALISATION_LAYERS) for w in layer.weights}
        undecayed = {
            "all": [],
            "all_but_norms": [name for name, it in variables.items() if id(it) in norms],
            "kernels": [name for name, it in variables.items() if id(it) in norms or not is_kernel(name, it)],
        }
        factors = _rate_factors(model, layer_decay) if layer_decay < 1 else {}
        return cls(frozenset(undecayed[decayed]), factors, hidden_kernels(model))


def _rate_factors(model: keras.Model, layer_decay: float) -> dict[str, float]:
    """Returns each weight's learning rate multiplier.

    The head's is 1, and each block's is `layer_decay` times the next block's."""
    if not (numbers := block_numbers(model)):
        raise InputError(
            "layer_decay needs to know the depth of each layer, which this model's layer names do not tell. "
            "docs/models.md says how hvdtrain's own are named."
        )
    top = max(numbers.values())
    return {name: layer_decay ** (top - number) for name, number in numbers.items()}


class Segment:
    """A run of consecutive layers. Its trainable weights form one bucket, with one variable, gradient and allreduce."""

    def __init__(
        self,
        model: keras.Model,
        variables: Mapping[str, keras.Variable],
        seeds: Sequence[keras.Variable],
        groups: WeightGroups,
    ) -> None:
        own = {id(variable) for variable in model.variables}
        named = [(name, variable) for name, variable in variables.items() if id(variable) in own]
        trainable = sorted((pair for pair in named if pair[1].trainable), key=lambda pair: pair[0] in groups.undecayed)
        self.input_shape = tuple(model.inputs[0].shape[1:])
        self._model = model
        self._weights = dict(trainable)
        self._statistics = {name: variable for name, variable in named if not variable.trainable}
        self._seeds = [(number, seed) for number, seed in enumerate(seeds) if id(seed) in own]
        self.weights = Layout({name: tuple(variable.shape) for name, variable in self._weights.items()})
        self.statistics = Layout({name: tuple(variable.shape) for name, variable in self._statistics.items()})
        # The weights with weight decay come first, so their count is enough to build the bucket's decay mask.
        self.decayed = sum(math.prod(variable.shape) for name, variable in trainable if name not in groups.undecayed)
        self.hidden = groups.hidden
        self.rate_factors = None
        if groups.rate_factors:  # a variable, since a constant of this size would be compiled into the update
            factors = np.array([groups.rate_factors[name] for name in self._weights], np.float32)
            self.rate_factors = tf.Variable(factors.repeat(self.weights.sizes), trainable=False)

    def __call__(
        self, inputs: tf.Tensor, weights: tf.Tensor, statistics: tf.Tensor, seed: tf.Tensor, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the outputs, the updated statistics, and the sum of the layers' regularisation losses."""
        stored = zip(self._statistics.values(), self.statistics.split(tf.stop_gradient(statistics)), strict=True)
        values = [
            *zip(self._weights.values(), self.weights.split(weights), strict=True),
            *((variable, tf.cast(value, variable.dtype)) for variable, value in stored),
            *(
                (state, tf.cast(tf.stack([tf.cast(seed, tf.int32), number << 16]), state.dtype))
                for number, state in self._seeds
            ),
        ]
        with keras.StatelessScope(values, collect_losses=True) as scope:
            outputs = self._model(inputs, training=training)
            penalty = tf.reduce_sum(join(self._model.losses))
        moved = join([scope.get_current_value(variable) for variable in self._statistics.values()])
        return outputs, tf.stop_gradient(moved), penalty


class Network:
    def __init__(
        self,
        model: keras.Model,
        spec: ModelSpec,
        bucket_bytes: float = math.inf,
        separate_head: bool = False,
        groups: WeightGroups = WeightGroups(),
    ) -> None:
        self.spec = spec
        self.input_dtype = tf.uint8 if spec.takes_images else tf.float32
        self.target_dtype = tf.float32 if spec.projection else tf.int64
        self.output_size: int = model.outputs[0].shape[-1]
        self.batch_norm_momenta = _batch_norm_momenta(model)
        head = _first_of_head(model, spec) if separate_head else None
        variables = named_variables(model)
        seeds = [variable for variable in model.variables if variable.name == "seed_generator_state"]
        self.has_random_layers = bool(seeds)
        self.segments = [Segment(segment, variables, seeds, groups) for segment in cut_model(model, bucket_bytes, head)]

    def first_trained(self, freeze_backbone: bool) -> int:
        """Returns the index of the first segment that gets a gradient. The head is the last segment."""
        return len(self.segments) - 1 if freeze_backbone else 0

    def normalise(self, inputs: tf.Tensor) -> tf.Tensor:
        if not self.spec.takes_images:
            return inputs
        normalisation = self.spec.normalisation
        scaled = (tf.cast(inputs, tf.float32) - normalisation.mean) * [1 / std for std in normalisation.std]
        return tf.reverse(scaled, [-1]) if normalisation.bgr else scaled

    def logits(
        self,
        inputs: tf.Tensor,
        weights: Sequence[tf.Tensor],
        statistics: Sequence[tf.Tensor],
        flip_average: bool = False,
    ) -> tf.Tensor:
        x = self.normalise(inputs)
        logits = self.of_normalised(x, weights, statistics)
        return (logits + self.of_normalised(tf.reverse(x, [2]), weights, statistics)) / 2 if flip_average else logits

    def of_normalised(
        self, x: tf.Tensor, weights: Sequence[tf.Tensor], statistics: Sequence[tf.Tensor], stop: int | None = None
    ) -> tf.Tensor:
        """Runs the segments before `stop`, or all of them, in evaluation mode."""
        for segment, own_weights, own_statistics in list(zip(self.segments, weights, statistics, strict=True))[:stop]:
            x, _, _ = segment(x, own_weights, own_statistics, tf.constant(0), training=False)
        return x


def _first_of_head(model: keras.Model, spec: ModelSpec) -> keras.Layer:
    """Returns the first layer of the head.

    The head includes its dropout layer, because a frozen backbone runs in evaluation mode, where dropout is off."""
    name = "embedding" if spec.embedding else HEAD_DROPOUT
    return next((layer for layer in model.layers if layer.name == name), head_of(model)[1])


def _batch_norm_momenta(model: keras.Model) -> dict[str, float]:
    """Returns the momentum of each batch-norm statistic that training updates, by the statistic's name."""
    names = {id(variable): name for name, variable in named_variables(model).items()}
    return {
        names[id(statistic)]: layer.momentum
        for _, layer in walk(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.built and layer.momentum < 1
        for statistic in (layer.moving_mean, layer.moving_variance)
    }
