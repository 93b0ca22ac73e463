"""Update rules, as pure functions on a flat bucket. Gradients arrive unscaled and averaged, in float32.

`hvdtrain.strategy.optimizers` lists each optimizer's slots, and the table's keys that its rule takes as keywords."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.engine.buckets import Layout, join

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_RMS_OF_ADAM = 0.2  # the usual root mean square of Adam's step, at a learning rate of 1


class Bucket(NamedTuple):
    layout: Layout
    weights: tf.Tensor
    gradient: tf.Tensor
    decay: tf.Tensor  # weight_decay x weights, and zero for those that do not decay
    slots: list[tf.Tensor]
    decayed: int  # the number of weights with weight decay, which come first
    hidden: frozenset[str]  # the names of the kernels of hidden layers


class Rates(NamedTuple):
    learning_rate: tf.Tensor  # with layer_decay, one for each weight
    momentum: tf.Tensor
    weight_decay: tf.Tensor
    update_number: tf.Tensor  # counts from 1


Updated = tuple[tf.Tensor, list[tf.Tensor]]  # the new weights and the new slots


@dataclass(frozen=True)
class Optimizer:
    rule: Callable[[Bucket, Rates], Updated]
    slots: tuple[str, ...]  # the names of its state, such as the momentum buffer, in a checkpoint
    decouples_decay: bool = False
    clip_norm: float | None = None
    ema: float | None = None  # the decay of the weight average


def _sgd(bucket: Bucket, rates: Rates, nesterov: bool) -> Updated:
    """SGD with momentum. The buffer sums raw gradients, as in PyTorch; Keras's SGD folds the learning rate in."""
    gradient = bucket.gradient + bucket.decay
    (velocity,) = bucket.slots
    velocity = rates.momentum * velocity + gradient
    direction = gradient + rates.momentum * velocity if nesterov else velocity
    return bucket.weights - rates.learning_rate * direction, [velocity]


def _adam(bucket: Bucket, rates: Rates, adam_betas: tuple[float, float], adam_epsilon: float) -> Updated:
    """Adam (Kingma and Ba 2015), with weight decay added to the gradient."""
    direction, slots = _adam_direction(bucket.gradient + bucket.decay, bucket, rates, adam_betas, adam_epsilon)
    return bucket.weights - rates.learning_rate * direction, slots


def _adamw(bucket: Bucket, rates: Rates, adam_betas: tuple[float, float], adam_epsilon: float) -> Updated:
    """AdamW (Loshchilov and Hutter 2019), which keeps weight decay out of the moments."""
    direction, slots = _adam_direction(bucket.gradient, bucket, rates, adam_betas, adam_epsilon)
    return bucket.weights - rates.learning_rate * (direction + bucket.decay), slots


def _lamb(bucket: Bucket, rates: Rates, adam_betas: tuple[float, float], adam_epsilon: float) -> Updated:
    """LAMB (You et al. 2020): AdamW's step, scaled to each tensor's norm.

    The step of a tensor without weight decay is not scaled. timm does the same, and its recipes rely on it."""
    direction, slots = _adam_direction(bucket.gradient, bucket, rates, adam_betas, adam_epsilon)
    layout = bucket.layout
    steps = []
    tensors = zip(layout.split(bucket.weights), layout.split(direction + bucket.decay), strict=True)
    for (weight, step), end in zip(tensors, itertools.accumulate(layout.sizes), strict=True):
        if end <= bucket.decayed:
            step *= tf.where(rates.weight_decay > 0, _trust_ratio(tf.norm(weight), tf.norm(step)), 1.0)
        steps.append(step)
    return bucket.weights - rates.learning_rate * join(steps), slots


def _muon(bucket: Bucket, rates: Rates, adam_betas: tuple[float, float], adam_epsilon: float) -> Updated:
    """Muon (Jordan et al. 2024): each hidden kernel follows its orthogonalised Nesterov momentum. The rest use AdamW.

    The kernels' steps are scaled to the size of Adam's (Liu et al. 2025), so one learning rate serves both. A kernel
    keeps its momentum in the slot of Adam's mean."""
    layout = bucket.layout
    of_adam, (mean, square) = _adam_direction(bucket.gradient, bucket, rates, adam_betas, adam_epsilon)
    momentum = rates.momentum * bucket.slots[0] + (1 - rates.momentum) * bucket.gradient
    nesterov = rates.momentum * momentum + (1 - rates.momentum) * bucket.gradient
    steps, means, momenta, directions = (
        dict(zip(layout.shapes, layout.split(flat), strict=True)) for flat in (of_adam, mean, momentum, nesterov)
    )
    alike = defaultdict(list)  # kernels of one shape are stacked, to make fewer and larger matrix products
    for name, shape in layout.shapes.items():
        if name in bucket.hidden:
            alike[math.prod(shape[:-1]), shape[-1]].append(name)
            means[name] = momenta[name]
    for shape, names in alike.items():
        matrices = _orthogonalised(tf.stack([tf.reshape(directions[name], shape) for name in names]))
        steps.update(zip(names, tf.unstack(_RMS_OF_ADAM * math.sqrt(max(shape)) * matrices), strict=True))
    step = join(list(steps.values())) + bucket.decay
    return bucket.weights - rates.learning_rate * step, [join(list(means.values())), square]


def _orthogonalised(matrices: tf.Tensor) -> tf.Tensor:
    """Moves the singular values of each matrix close to 1, by five steps of the Newton-Schulz iteration.

    A step multiplies the matrix by a polynomial of its Gram matrix. For an oblong matrix it is cheaper to take several
    steps on the small Gram matrix alone. That magnifies rounding, so a GPU, whose products use TF32, does not."""
    _, rows, columns = matrices.shape
    is_tall = rows > columns
    is_oblong = max(rows, columns) > 2 * min(rows, columns)
    x = matrices / tf.maximum(tf.norm(matrices, axis=(1, 2), keepdims=True), 1e-7)
    for steps in [2, 3] if is_oblong and not tf.config.get_visible_devices("GPU") else [1] * 5:
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)  # the smaller of the two
        product = factor = _newton_schulz_factor(gram)
        for _ in range(steps - 1):
            gram = factor @ gram @ factor
            factor = _newton_schulz_factor(gram)
            product = product @ factor if is_tall else factor @ product
        x = x @ product if is_tall else product @ x
    return x


def _newton_schulz_factor(gram: tf.Tensor) -> tf.Tensor:
    a, b, c = _NEWTON_SCHULZ
    return a * tf.eye(gram.shape[-1]) + b * gram + c * gram @ gram


def _adam_direction(
    gradient: tf.Tensor, bucket: Bucket, rates: Rates, betas: tuple[float, float], epsilon: float
) -> Updated:
    beta1, beta2 = betas
    mean, square = bucket.slots
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient * gradient
    root = tf.sqrt(square / (1 - beta2**rates.update_number))
    return mean / (1 - beta1**rates.update_number) / (root + epsilon), [mean, square]


def _lars(bucket: Bucket, rates: Rates, lars_trust: float) -> Updated:
    """LARS (You et al. 2017, algorithm 1).

    As usual, biases and normalisation weights use the unscaled learning rate."""
    steps = []
    tensors = map(bucket.layout.split, (bucket.weights, bucket.gradient, bucket.decay))
    for weight, gradient, decay in zip(*tensors, strict=True):
        ratio = _trust_ratio(lars_trust * tf.norm(weight), tf.norm(gradient) + tf.norm(decay))
        steps.append((ratio if weight.shape.rank > 1 else 1.0) * (gradient + decay))
    (velocity,) = bucket.slots
    velocity = rates.momentum * velocity + rates.learning_rate * join(steps)
    return bucket.weights - velocity, [velocity]


def _trust_ratio(weight_norm: tf.Tensor, step_norm: tf.Tensor) -> tf.Tensor:
    return tf.where((weight_norm > 0) & (step_norm > 0), weight_norm / step_norm, 1.0)


RULES: dict[str, Callable[..., Updated]] = {
    "nesterov": functools.partial(_sgd, nesterov=True),
    "momentum": functools.partial(_sgd, nesterov=False),
    "adam": _adam,
    "adamw": _adamw,
    "lars": _lars,
    "lamb": _lamb,
    "muon": _muon,
}
