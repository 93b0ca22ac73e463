"""PyTorch's bicubic resizing along one axis, expressed as a matrix.

TensorFlow's bicubic resize uses different weights and has no XLA kernel. The new size is computed as a sum of ones, so
that one graph of stock operations works for every image size."""

import numpy as np
from keras import KerasTensor, ops

_REACH = 2  # the radius of the cubic kernel, in samples


def bicubic_matrix(ones: KerasTensor, old_size: int, antialias: bool) -> KerasTensor:
    """Returns the resizing matrix, of shape (new size, old size). `ones` is a float32 vector of the new size."""
    stride = ops.divide(float(old_size), ops.sum(ones))
    centres = ops.expand_dims((ops.cumsum(ones, axis=0) - 0.5) * stride - 0.5, 1)
    if antialias:  # as in Pillow: the kernel widens when downscaling, and is cut off at the borders
        weights = _cubic((centres - np.arange(old_size, dtype=np.float32)) / ops.maximum(stride, 1.0), -0.5)
        return weights / ops.sum(weights, axis=1, keepdims=True)
    taps = np.arange(-_REACH, old_size + _REACH)
    nearest_sample = np.eye(old_size, dtype=np.float32)[taps.clip(0, old_size - 1)]
    return ops.matmul(_cubic(centres - taps.astype(np.float32), -0.75), nearest_sample)


def _cubic(offsets: KerasTensor, a: float) -> KerasTensor:
    """Evaluates Keys' cubic convolution kernel."""
    x = ops.minimum(ops.abs(offsets), float(_REACH))
    return ops.where(x < 1.0, (x * (a + 2) - (a + 3)) * x * x + 1.0, (((x - 5.0) * x + 8.0) * x - 4.0) * a)
