"""A frozen first convolution that whitens the image's patches.

Neighbouring pixels are strongly correlated, which slows the first layers' learning. After whitening, every direction
in a patch has the same variance."""

import keras
import numpy as np

WHITENING = "stem_whitening"
WINDOW = 3
_COMPONENTS = 12  # of a patch's 27. The others are mostly noise, and whitening them slows learning
_EPSILON = 5e-4  # limits the gain in directions that hold only noise


def whitening_stem(images: keras.KerasTensor, stride: int) -> keras.KerasTensor:
    """Adds the convolution and its ReLU. A new run replaces the random kernel with `whitening_kernel`."""
    conv = keras.layers.Conv2D(2 * _COMPONENTS, WINDOW, stride, use_bias=False, trainable=False, name=WHITENING)
    return keras.layers.ReLU(name=f"{WHITENING}_relu")(conv(images))


def whitening_kernel(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the kernel that whitens the patches of these normalised images.

    Half of its filters are the patches' largest principal components, scaled to unit variance. The other half are
    their negatives, so that the ReLU that follows loses nothing."""
    height, width, channels, filters = shape
    windows = np.lib.stride_tricks.sliding_window_view(images, (height, width, channels), axis=(1, 2, 3))
    patches = windows[:, ::height, ::width].reshape(-1, height * width * channels).astype(np.float64)
    variances, directions = np.linalg.eigh(patches.T @ patches / len(patches))
    largest = (directions / np.sqrt(variances + _EPSILON))[:, ::-1][:, : filters // 2]
    return np.hstack([largest, -largest]).reshape(shape).astype(np.float32)
