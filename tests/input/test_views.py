import numpy as np
import pytest
from PIL import Image

from hvdtrain.input.views import crop_and_resize
from hvdtrain.strategy.table import View


@pytest.mark.parametrize("seed", range(20))
def test_a_snapped_crop_is_a_resize_and_then_a_cut(seed):
    random = np.random.default_rng(seed)
    pixels = random.integers(60, 200, (*random.integers(20, 400, 2), 3), np.uint8)
    height, width = (32 * side // min(pixels.shape[:2]) for side in pixels.shape[:2])
    resized = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
    top = (height - 28) // 2
    left = (width - 28) // 2
    view = View(image_size=28, crop="snapped", crop_fraction=28 / 32, interpolation="bicubic")
    ours = crop_and_resize(view, pixels, view.image_size).numpy().astype(int)
    assert np.abs(ours - resized[top : top + 28, left : left + 28]).max() <= 1
