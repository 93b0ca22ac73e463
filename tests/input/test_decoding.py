import io

import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hvdtrain.input.decoding import draw_crop, shrinks_for

ENCODINGS = [
    ("RGB", {"subsampling": 0}),
    ("RGB", {"subsampling": 2}),
    ("RGB", {"progressive": True}),
    ("RGB", {"restart_marker_rows": 1}),
    ("L", {}),
]


@st.composite
def spans(draw):
    side = draw(st.integers(1, 200))
    start = draw(st.integers(0, side - 1))
    return side, start, draw(st.integers(1, side - start))


@given(spans(), spans(), st.integers(1, 40), st.integers(1, 40), st.booleans(), st.sampled_from(ENCODINGS))
def test_any_window_of_any_jpeg_matches_tensorflow(rows, columns, out_height, out_width, flip, encoding):
    (image_height, top, height) = rows
    (image_width, left, width) = columns
    y, x = np.mgrid[:image_height, :image_width]
    ramps = np.stack([y, x, (y + x) // 2], axis=2).astype(np.uint8)  # so an error in value is an error in pixels
    Image.fromarray(ramps).convert(encoding[0]).save(file := io.BytesIO(), "JPEG", quality=98, **encoding[1])

    out = np.zeros((out_height, out_width, 3), np.uint8)
    (shrink,) = shrinks_for(np.array([[height, width]]), (out_height, out_width)).tolist()
    draw_crop(file.getvalue(), [top, left, height, width], shrink, flip, out)

    crop = tf.io.decode_jpeg(file.getvalue(), channels=3)[top : top + height, left : left + width]
    grid = min(max(min(height // out_height, width // out_width), 1), 8)
    expected = tf.image.resize(crop, (out_height, out_width))
    np.testing.assert_allclose(out[:, ::-1] if flip else out, expected, atol=3 + 2 * grid)
