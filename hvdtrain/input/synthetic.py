"""Synthetic data: random vectors, in two classes that a fixed hyperplane separates."""

import numpy as np

from hvdtrain.input.randomness import Stream, key, uniforms


def synthetic_samples(indices: np.ndarray, features: int, for_training: bool) -> tuple[np.ndarray, np.ndarray]:
    normal = uniforms(key(Stream.SYNTHETIC), np.zeros(1), features)[0] - 0.5
    vectors = 2 * uniforms(key(Stream.SYNTHETIC, for_training), indices, features) - 1
    return vectors.astype(np.float32), ((vectors * normal).sum(axis=1) > 0).astype(np.int32)
